// A checked list of ops that one team runs from start to end, once or many times.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include "matrix.h"
#include "rehearsal.h"
#include "sequences.h"

namespace foveal {

using Input = Array2<const float>;
using Output = Array2<float>;
using Vector = Array1<const float>;
using NormArguments = std::tuple<Vector, std::optional<Vector>, float, bool>;  // weight, bias, eps, centered

// One layer's experts, as (gate, up, down), all of one shape and format.
class Experts {
 public:
  explicit Experts(std::vector<std::tuple<Matrix, Matrix, Matrix>> matrices);

  std::span<const Expert> packed() const { return packed_; }
  const InstructionSet& kernels() const { return std::get<0>(matrices_.front()).kernels(); }

 private:
  std::vector<std::tuple<Matrix, Matrix, Matrix>> matrices_;
  std::vector<Expert> packed_;
};

DeltaShape checked_delta_shape(int key_heads, int value_heads, int key_dim, int value_dim, int taps);

// A LoRA adapter's updates, as (site, shrink, expand), and the scales of some, as (site, scale).
class Adapter {
 public:
  Adapter(const std::vector<std::tuple<int64_t, Matrix, Matrix>>& updates,
          const std::vector<std::tuple<int64_t, Vector>>& scales);
  Adapter(const Adapter&) = delete;  // `by_site_` points into `scales_`

  std::span<const LowRank> updates() const { return by_site_; }
  bool is_packed_for(const InstructionSet& kernels) const;

 private:
  std::vector<Matrix> matrices_;
  std::vector<std::vector<float>> scales_;
  std::vector<LowRank> by_site_;
};

// The first row, the count, and the adapter, which must outlive a run whatever becomes of the caller's list.
using AdapterRows = std::tuple<int64_t, int64_t, std::shared_ptr<const Adapter>>;

class Program {
 public:
  explicit Program(const InstructionSet& kernels) : kernels_(kernels) {}

  void norm(const Input& input, const Output& output, const NormArguments& norm);
  void linear(const Input& input, const Output& output, const Matrix& weight,
              const std::optional<Vector>& bias, const std::optional<NormArguments>& norm,
              Activation activation, const Matrix* up, const std::optional<Vector>& up_bias,
              const std::optional<Input>& residual, int64_t site, int64_t up_site);
  void head(const Input& input, const Output& output, const Matrix& weight, int64_t count);
  void attention(const Input& query, const Input& key, const Input& value, const Output& output, int heads,
                 const std::vector<int64_t>& query_lengths, const std::vector<int64_t>& key_lengths,
                 const std::optional<Input>& rotation, bool in_bytes);
  void paged_attention(const Input& qkv, const Output& output, const Array2<uint8_t>& cache, int heads,
                       int kv_heads, const Input& rotation, const std::optional<NormArguments>& query_norm,
                       const std::optional<NormArguments>& key_norm,
                       const std::optional<NormArguments>& value_norm, const AttentionKind& kind);
  void rowwise(const Input& input, const Output& output, const std::optional<NormArguments>& norm,
               Activation activation, const std::optional<Input>& factor,
               const std::optional<Input>& residual, float scale, float cap);
  void experts(const Input& input, const Output& output, const Input& scores,
               const std::shared_ptr<const Experts>& experts, int chosen, const NormArguments& norm,
               Activation activation, const std::optional<Vector>& expert_scales,
               const std::optional<Input>& shared, const std::optional<Input>& residual);
  void gated_delta(const Input& input, const Input& steps, const Output& output, const Output& states,
                   const DeltaShape& shape, const Input& filter, const Vector& rates,
                   const Vector& step_biases, const NormArguments& norm);
  void short_convolution(const Input& input, const Output& output, const Output& states, const Input& filter);

  // Runs each op on its first `rows` rows. `attention` always covers all of its segments.
  void run(int64_t rows, const Sequences* sequences, const std::vector<AdapterRows>& adapters, int threads,
           TimedRehearsal* rehearsal);

 private:
  struct Step {
    int64_t rows;
    std::span<const TokenRun> tokens;
    std::span<const StateRun> states;
    std::span<const AdapterRun> adapters;
  };
  struct Site {
    int64_t index, outputs, inputs;
  };
  using Op = std::function<void(const Step&, Member&)>;

  void add(int64_t rows, ScratchSize scratch, Op op);
  template <class T>
  Rows<T> hold(const Array2<T>& array, int64_t rows, int64_t width, const char* name);
  Rows<const float> hold(const std::optional<Input>& array, int64_t rows, int64_t width, const char* name);
  const float* hold(const std::optional<Vector>& vector, int64_t width);
  Norm hold(const std::optional<NormArguments>& norm, int64_t width);
  Packed hold(const Matrix& matrix);

  const InstructionSet& kernels_;
  std::vector<Op> ops_;
  std::vector<std::shared_ptr<const void>> held_;  // all that the ops point into
  std::vector<Site> sites_;
  ScratchSize scratch_;
  int64_t max_rows_ = std::numeric_limits<int64_t>::max();
  std::optional<int64_t> cache_pages_, state_slots_;  // of the smallest caches
  int runs_in_progress_ = 0;                          // guarded by the GIL
};

// output[row] = the cosines, then the sines, of positions[axes[i], row] * frequencies[i].
void rotation(const Array2<const int64_t>& positions, const Vector& frequencies,
              const Array1<const int64_t>& axes, const Output& output);

}  // namespace foveal
