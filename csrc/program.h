// A checked list of ops that one team runs from start to end, once or many times.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include "matrix.h"

namespace foveal {

using Input = Array2<const float>;
using Output = Array2<float>;
using Vector = Array1<const float>;
using NormArguments = std::tuple<Vector, std::optional<Vector>, float, bool>;  // weight, bias, eps, centered

// Where the rows of a step lie in their sequences, and those in the cache.
class Sequences {
 public:
  Sequences(const std::vector<int64_t>& starts, const std::vector<int64_t>& counts,
            std::vector<std::vector<int32_t>> pages);
  Sequences(const Sequences&) = delete;

  TokenRuns runs() const { return {runs_.data(), static_cast<int64_t>(runs_.size())}; }
  int64_t rows() const { return rows_; }
  int64_t highest_page() const { return highest_page_; }

 private:
  std::vector<std::vector<int32_t>> pages_;
  std::vector<TokenRun> runs_;
  int64_t rows_ = 0, highest_page_ = -1;
};

class Program {
 public:
  explicit Program(const InstructionSet& kernels) : kernels_(kernels) {}

  void norm(const Input& input, const Output& output, const NormArguments& norm);
  void linear(const Input& input, const Output& output, const Matrix& weight,
              const std::optional<Vector>& bias, const std::optional<NormArguments>& norm,
              Activation activation, const Matrix* up, const std::optional<Vector>& up_bias,
              const std::optional<Input>& residual);
  void attention(const Input& query, const Input& key, const Input& value, const Output& output, int heads,
                 const std::vector<int64_t>& query_lengths, const std::vector<int64_t>& key_lengths,
                 const std::optional<Input>& rotation);
  void paged_attention(const Input& qkv, const Output& output, const Array2<uint8_t>& cache, int heads,
                       int kv_heads, const Input& rotation, const std::optional<NormArguments>& query_norm,
                       const std::optional<NormArguments>& key_norm);

  // Runs each op on its first `rows` rows. `attention` always covers all of its segments.
  void run(int64_t rows, const Sequences* sequences, int threads) const;

 private:
  using Op = std::function<void(int64_t rows, TokenRuns, Member&)>;

  void add(int64_t rows, ScratchSize scratch, Op op);
  template <class T>
  Rows<T> hold(const Array2<T>& array, int64_t rows, int64_t width, const char* name);
  const float* hold(const std::optional<Vector>& vector, int64_t width);
  Norm hold(const std::optional<NormArguments>& norm, int64_t width);
  Packed hold(const Matrix& matrix);

  const InstructionSet& kernels_;
  std::vector<Op> ops_;
  std::vector<std::shared_ptr<const void>> held_;  // all that the ops point into
  ScratchSize scratch_;
  int64_t max_rows_ = std::numeric_limits<int64_t>::max();
  std::optional<int64_t> cache_pages_;  // of the smallest cache
};

// output[row] = the cosines, then the sines, of positions[axes[i], row] * frequencies[i].
void rotation(const Array2<const int64_t>& positions, const Vector& frequencies,
              const Array1<const int64_t>& axes, const Output& output);

}  // namespace foveal
