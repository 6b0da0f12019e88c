#include "program.h"

#include <algorithm>
#include <cmath>

#include "short_convolution.h"
#include "threads.h"

namespace foveal {
namespace {

int head_dim_of(int64_t width, int heads) {
  require(heads >= 1 && heads <= kMaxHeads, "there must be between 1 and 4096 heads");
  require(width >= heads && width % heads == 0, "the heads must divide the width");
  require(width / heads <= kMaxHeadDim, "a head has at most 512 dimensions");
  return static_cast<int>(width / heads);
}

class Counted {
 public:
  explicit Counted(int& count) : count_(count) { ++count_; }
  ~Counted() { --count_; }

 private:
  int& count_;
};

}  // namespace

Experts::Experts(std::vector<std::tuple<Matrix, Matrix, Matrix>> matrices) : matrices_(std::move(matrices)) {
  require(!matrices_.empty() && matrices_.size() <= kMaxHeads, "there must be between 1 and 4096 experts");
  const auto& [first_gate, first_up, first_down] = matrices_.front();
  const auto fits = [&](const Matrix& matrix, const Packed& like, int64_t outputs, int64_t inputs) {
    const Packed& own = matrix.packed();
    return own.outputs == outputs && own.inputs == inputs && own.rotated == like.rotated &&
           &matrix.kernels() == &kernels();
  };
  const Packed& first = first_gate.packed();
  for (const auto& [gate, up, down] : matrices_) {
    require(fits(gate, first, first.outputs, first.inputs) && fits(up, first, first.outputs, first.inputs) &&
                fits(down, first_down.packed(), first.inputs, first.outputs),
            "all experts must have one shape, and be rotated alike");
    packed_.push_back({gate.packed(), up.packed(), down.packed()});
  }
}

DeltaShape checked_delta_shape(int key_heads, int value_heads, int key_dim, int value_dim, int taps) {
  require(key_heads >= 1 && value_heads >= 1 && value_heads <= kMaxHeads && value_heads % key_heads == 0,
          "the key heads must divide at most 4096 value heads");
  require(std::min(key_dim, value_dim) >= 1 && std::max(key_dim, value_dim) <= kMaxHeadDim,
          "a head has at least 1 and at most 512 dimensions");
  require(taps >= 1 && taps <= 64, "a convolution has between 1 and 64 taps");
  return {key_heads, value_heads, key_dim, value_dim, taps};
}

Adapter::Adapter(const std::vector<std::tuple<int64_t, Matrix, Matrix>>& updates,
                 const std::vector<std::tuple<int64_t, Vector>>& scales) {
  for (const auto& [site, shrink, expand] : updates) {
    require(site >= 0 && site < 1 << 20, "no such site");
    require(shrink.packed().outputs == expand.packed().inputs && expand.packed().inputs <= kMaxRank,
            "an update's matrices must agree on a rank of at most 1536");
    require(&shrink.kernels() == &expand.kernels() && is_packed_for(shrink.kernels()),
            "an adapter's matrices must be packed alike");
    require(!shrink.packed().rotated && !expand.packed().rotated, "an adapter's matrices cannot be rotated");
    matrices_.push_back(shrink);
    matrices_.push_back(expand);
    by_site_.resize(std::max<size_t>(by_site_.size(), site + 1));
    by_site_[site] = {shrink.packed(), expand.packed()};
  }
  scales_.resize(by_site_.size());
  for (const auto& [site, scale] : scales) {
    require(site >= 0 && site < std::ssize(by_site_) && length(scale) == by_site_[site].expand.outputs,
            "a scale needs an update, and a value for each of its outputs");
    require_aligned(scale, "a scale");
    scales_[site].assign(scale.data(), scale.data() + length(scale));
    by_site_[site].scale = scales_[site].data();
  }
}

bool Adapter::is_packed_for(const InstructionSet& kernels) const {
  return matrices_.empty() || &matrices_.front().kernels() == &kernels;
}

template <class T>
Rows<T> Program::hold(const Array2<T>& array, int64_t rows, int64_t width, const char* name) {
  held_.push_back(std::make_shared<Array2<T>>(array));
  return rows_of(array, rows, width, name);
}

Rows<const float> Program::hold(const std::optional<Input>& array, int64_t rows, int64_t width,
                                const char* name) {
  return array ? hold(*array, rows, width, name) : Rows<const float>{};
}

const float* Program::hold(const std::optional<Vector>& vector, int64_t width) {
  if (!vector) return nullptr;
  require(length(*vector) == width, "a bias or a norm's weight has the wrong length");
  require_aligned(*vector, "a bias or a norm's weight");
  held_.push_back(std::make_shared<Vector>(*vector));
  return vector->data();
}

Norm Program::hold(const std::optional<NormArguments>& norm, int64_t width) {
  if (!norm) return {};
  const auto& [weight, bias, eps, centered] = *norm;
  return {hold(std::optional(weight), width), hold(bias, width), eps, centered};
}

Packed Program::hold(const Matrix& matrix) {
  require(&matrix.kernels() == &kernels_, "the matrix was packed for another instruction set");
  held_.push_back(matrix.memory());
  return matrix.packed();
}

void Program::add(int64_t rows, ScratchSize scratch, Op op) {
  require(runs_in_progress_ == 0, "a program cannot grow while another thread runs it");
  max_rows_ = std::min(max_rows_, rows);
  scratch_ = {std::max(scratch_.each, scratch.each), std::max(scratch_.shared, scratch.shared)};
  ops_.push_back(std::move(op));
}

void Program::norm(const Input& input, const Output& output, const NormArguments& norm) {
  const int64_t rows = length(input), width = length(input, 1);
  const NormOp op{hold(input, rows, width, "input"), hold(output, rows, width, "output"), width,
                  hold(std::optional(norm), width)};
  add(rows, {},
      [op, kernel = kernels_.norm](const Step& step, Member& member) { kernel(op, step.rows, member); });
}

void Program::linear(const Input& input, const Output& output, const Matrix& weight,
                     const std::optional<Vector>& bias, const std::optional<NormArguments>& norm,
                     Activation activation, const Matrix* up, const std::optional<Vector>& up_bias,
                     const std::optional<Input>& residual, int64_t site, int64_t up_site) {
  const int64_t rows = length(input), inputs = weight.packed().inputs, outputs = weight.packed().outputs;
  require(!up || (up->packed().inputs == inputs && up->packed().outputs == outputs),
          "a gate and its up projection differ in shape");
  require(!up || up->packed().rotated == weight.packed().rotated,
          "a gate and its up projection must both be rotated, or neither");
  const LinearOp op{
      .input = hold(input, rows, inputs, "input"),
      .residual = hold(residual, rows, outputs, "residual"),
      .output = hold(output, rows, outputs, "output"),
      .norm = hold(norm, inputs),
      .weight = hold(weight),
      .up = up ? hold(*up) : Packed{},
      .bias = hold(bias, outputs),
      .up_bias = hold(up_bias, outputs),
      .activation = activation,
      .site = site,
      .up_site = up_site,
  };
  sites_.insert(sites_.end(), {{site, outputs, inputs}, {up_site, outputs, inputs}});
  add(rows, kernels_.linear_scratch(op), [op, kernel = kernels_.linear](const Step& step, Member& member) {
    kernel(op, step.rows, step.adapters, member);
  });
}

void Program::head(const Input& input, const Output& output, const Matrix& weight, int64_t count) {
  require(count >= 1, "a head gives at least one output exactly");
  const int64_t rows = length(input);
  const Packed& packed = weight.packed();
  // Where more than a few of the panels would be read twice, the plain way is the faster.
  constexpr int kPanelsForEach = 16;
  if (packed.bits != 12 || rows > kMostHeadRows ||
      count > packed.panels() / kPanelsForEach / std::max<int64_t>(rows, 1)) {
    return linear(input, output, weight, {}, {}, Activation::kNone, nullptr, {}, {}, -1, -1);
  }
  const HeadOp op{hold(input, rows, packed.inputs, "input"), hold(output, rows, packed.outputs, "output"),
                  hold(weight), static_cast<int>(count)};
  add(rows, kernels_.head_scratch(op),
      [op, kernel = kernels_.head](const Step& step, Member& member) { kernel(op, step.rows, member); });
}

void Program::attention(const Input& query, const Input& key, const Input& value, const Output& output,
                        int heads, const std::vector<int64_t>& query_lengths,
                        const std::vector<int64_t>& key_lengths, const std::optional<Input>& rotation,
                        bool in_bytes) {
  const int64_t width = length(query, 1);
  const int dim = head_dim_of(width, heads);
  require(query_lengths.size() == key_lengths.size(), "each segment needs a query length and a key length");
  require(!rotation || (query_lengths == key_lengths && dim % 2 == 0),
          "a rotation needs equal query and key lengths, and heads of even size");
  require(std::max(length(query), length(key)) <= kMaxRows, "attention takes at most 2^31 rows");
  const auto key_runs = std::make_shared<std::vector<KeyRun>>();
  const auto query_runs = std::make_shared<std::vector<QueryRun>>();
  int64_t queries = 0, keys = 0, longest = 1;
  for (size_t i = 0; i < key_lengths.size(); ++i) {
    require(query_lengths[i] >= 1 && query_lengths[i] <= length(query) - queries && key_lengths[i] >= 1 &&
                key_lengths[i] <= length(key) - keys,
            "a segment is empty or overruns the rows");
    const int64_t first_run = key_runs->size();
    for (int64_t done = 0; done < key_lengths[i]; done += kRunKeys) {
      key_runs->push_back({keys + done, std::min<int64_t>(kRunKeys, key_lengths[i] - done)});
    }
    for (int64_t done = 0; done < query_lengths[i]; done += kRunQueries) {
      query_runs->push_back({queries + done, std::min<int64_t>(kRunQueries, query_lengths[i] - done),
                             first_run, ceil_div(key_lengths[i], kRunKeys)});
    }
    queries += query_lengths[i];
    keys += key_lengths[i];
    longest = std::max(longest, key_lengths[i]);
  }
  held_.insert(held_.end(), {key_runs, query_runs});
  const AttentionOp op{
      .query = hold(query, queries, width, "query"),
      .key = hold(key, keys, width, "key"),
      .value = hold(value, keys, width, "value"),
      .rotation = hold(rotation, queries, dim, "rotation"),
      .output = hold(output, queries, width, "output"),
      .heads = heads,
      .head_dim = dim,
      .key_runs = key_runs->data(),
      .query_runs = query_runs->data(),
      .key_run_count = std::ssize(*key_runs),
      .query_run_count = std::ssize(*query_runs),
      .longest_key_run = static_cast<int>(std::min<int64_t>(longest, kRunKeys)),
  };
  const bool takes_bytes = in_bytes && kernels_.bytes->attention && dim <= kGroup;
  const auto kernel = takes_bytes ? kernels_.bytes->attention : kernels_.attention;
  add(queries, kernels_.attention_scratch(op),
      [op, kernel](const Step&, Member& member) { kernel(op, member); });
}

void Program::paged_attention(const Input& qkv, const Output& output, const Array2<uint8_t>& cache, int heads,
                              int kv_heads, const Input& rotation,
                              const std::optional<NormArguments>& query_norm,
                              const std::optional<NormArguments>& key_norm,
                              const std::optional<NormArguments>& value_norm, const AttentionKind& kind) {
  const int64_t rows = length(qkv), width = length(output, 1);
  const int dim = head_dim_of(width, heads);
  require(kv_heads >= 1 && heads % kv_heads == 0, "the key heads must divide the query heads");
  require(kind.window >= 0 && kind.unrotated >= 0 && kind.unrotated < dim, "no such window or rotation");
  require((dim - kind.unrotated) % 2 == 0, "a rotation needs heads of even size");
  const Rows<uint8_t> pages = hold(cache, length(cache), kv_heads * kernels_.head_page_bytes(dim), "cache");
  require((reinterpret_cast<uintptr_t>(pages.data) | pages.stride) % sizeof(float) == 0,
          "the cache is misaligned");
  PagedAttentionOp op{
      .rotation = hold(rotation, rows, dim - kind.unrotated, "rotation"),
      .output = hold(output, rows, width, "output"),
      .cache = {reinterpret_cast<std::byte*>(pages.data), pages.stride},
      .query_norm = hold(query_norm, dim),
      .key_norm = hold(key_norm, dim),
      .heads = heads,
      .kv_heads = kv_heads,
      .head_dim = dim,
      .kind = kind,
      .value_norm = hold(value_norm, dim),
  };
  op.qkv = hold(qkv, rows, int64_t{op.blocks()} * dim, "qkv");
  cache_pages_ = std::min(cache_pages_.value_or(length(cache)), length(cache));
  add(rows, kernels_.paged_attention_scratch(op),
      [op, kernel = kernels_.paged_attention](const Step& step, Member& member) {
        kernel(op, step.tokens, member);
      });
}

void Program::rowwise(const Input& input, const Output& output, const std::optional<NormArguments>& norm,
                      Activation activation, const std::optional<Input>& factor,
                      const std::optional<Input>& residual, float scale, float cap) {
  const int64_t rows = length(input), width = length(input, 1);
  const RowwiseOp op{
      .input = hold(input, rows, width, "input"),
      .factor = hold(factor, rows, width, "factor"),
      .residual = hold(residual, rows, width, "residual"),
      .output = hold(output, rows, width, "output"),
      .width = width,
      .norm = hold(norm, width),
      .activation = activation,
      .scale = scale,
      .cap = cap,
  };
  add(rows, {},
      [op, kernel = kernels_.rowwise](const Step& step, Member& member) { kernel(op, step.rows, member); });
}

void Program::experts(const Input& input, const Output& output, const Input& scores,
                      const std::shared_ptr<const Experts>& experts, int chosen, const NormArguments& norm,
                      Activation activation, const std::optional<Vector>& expert_scales,
                      const std::optional<Input>& shared, const std::optional<Input>& residual) {
  require(experts && &experts->kernels() == &kernels_, "the experts were packed for another instruction set");
  const int64_t rows = length(input), width = experts->packed()[0].gate.inputs,
                count = experts->packed().size();
  require(chosen >= 1 && chosen <= count, "a row takes at least one expert, and at most all");
  held_.push_back(experts);
  const ExpertsOp op{
      .input = hold(input, rows, width, "input"),
      .residual = hold(residual, rows, width, "residual"),
      .scores = hold(scores, rows, count + shared.has_value(), "scores"),
      .shared = hold(shared, rows, width, "shared"),
      .output = hold(output, rows, width, "output"),
      .norm = hold(std::optional(norm), width),
      .experts = experts->packed(),
      .expert_scales = hold(expert_scales, count),
      .chosen = chosen,
      .activation = activation,
  };
  add(rows, kernels_.experts_scratch(op),
      [op, kernel = kernels_.experts](const Step& step, Member& member) { kernel(op, step.rows, member); });
}

void Program::gated_delta(const Input& input, const Input& steps, const Output& output, const Output& states,
                          const DeltaShape& shape, const Input& filter, const Vector& rates,
                          const Vector& step_biases, const NormArguments& norm) {
  const int64_t rows = length(input), heads = shape.value_heads;
  const GatedDeltaOp op{shape,
                        hold(input, rows, shape.input_width(), "input"),
                        hold(steps, rows, 2 * heads, "steps"),
                        hold(filter, shape.taps, shape.channels(), "filter"),
                        hold(output, rows, heads * shape.value_dim, "output"),
                        hold(states, length(states), heads * shape.head_floats(), "states"),
                        hold(std::optional(rates), heads),
                        hold(std::optional(step_biases), heads),
                        hold(std::optional(norm), shape.value_dim)};
  state_slots_ = std::min(state_slots_.value_or(length(states)), length(states));
  add(rows, kernels_.gated_delta_scratch(op),
      [op, kernel = kernels_.gated_delta](const Step& step, Member& member) {
        kernel(op, step.states, member);
      });
}

void Program::short_convolution(const Input& input, const Output& output, const Output& states,
                                const Input& filter) {
  const int64_t rows = length(input), taps = length(filter), channels = length(filter, 1);
  require(taps >= 2 && taps <= ShortConvolution::kMaxTaps, "a short convolution has between 2 and 16 taps");
  require(channels <= kMaxRows, "a short convolution has at most 2^31 channels");
  const ShortConvolution op{channels,
                            static_cast<int>(taps),
                            hold(input, rows, 3 * channels, "input"),
                            hold(filter, taps, channels, "filter"),
                            hold(output, rows, channels, "output"),
                            hold(states, length(states), (taps - 1) * channels, "states")};
  state_slots_ = std::min(state_slots_.value_or(length(states)), length(states));
  add(rows, {}, [op](const Step& step, Member& member) { op(step.states, member); });
}

void Program::run(int64_t rows, const Sequences* sequences, const std::vector<AdapterRows>& adapters,
                  int threads, TimedRehearsal* rehearsal) {
  require(rows >= 0 && rows <= max_rows_, "the program was made for fewer rows");
  if (cache_pages_) {
    require(sequences && sequences->rows() == rows, "the sequences must cover the rows exactly");
    require(sequences->highest_page() < *cache_pages_, "a page lies outside the cache");
  }
  if (state_slots_) {
    require(sequences && sequences->rows() == rows && (rows == 0 || !sequences->state_runs().empty()),
            "the sequences must cover the rows exactly, and have states");
    require(sequences->highest_slot() < *state_slots_, "a state's slot lies outside the cache");
  }
  std::vector<AdapterRun> runs;
  for (const auto& [first, count, adapter] : adapters) {
    const int64_t done = runs.empty() ? 0 : runs.back().first + runs.back().count;
    require(first >= done && count >= 1 && first <= rows - count,
            "adapters' rows must ascend within the batch");
    require(adapter && adapter->is_packed_for(kernels_),
            "the adapter was packed for another instruction set");
    runs.push_back({first, count, adapter->updates()});
    for (const Site& site : sites_) {
      const LowRank* update = runs.back().at(site.index);
      require(!update || (update->shrink.inputs == site.inputs && update->expand.outputs == site.outputs),
              "an adapter's update does not fit its matrix");
    }
  }
  const Step step =
      sequences ? Step{rows, sequences->runs(), sequences->state_runs(), runs} : Step{rows, {}, {}, runs};
  const Counted running(runs_in_progress_);
  run_team(
      threads, scratch_,
      [&](Member& member) {
        for (const Op& op : ops_) op(step, member);
      },
      rehearsal);
}

void rotation(const Array2<const int64_t>& positions, const Vector& frequencies,
              const Array1<const int64_t>& axes, const Output& output) {
  const int64_t rows = length(positions, 1), half = length(frequencies);
  require(length(axes) == half, "each frequency needs an axis");
  const Rows<float> out = rows_of(output, rows, 2 * half, "output");
  require_aligned(positions, "positions");
  require_aligned(frequencies, "frequencies");
  require_aligned(axes, "axes");
  // A copy, which stays as it was checked even if the output shares the original's memory.
  const std::vector<int64_t> axis_of(axes.data(), axes.data() + half);
  for (int64_t axis : axis_of) require(axis >= 0 && axis < length(positions), "no such axis");
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < half; ++i) {
      const float angle = static_cast<float>(positions(axis_of[i], row)) * frequencies(i);
      out[row][i] = std::cos(angle);
      out[row][half + i] = std::sin(angle);
    }
  }
}

}  // namespace foveal
