// The gated delta rule, with the convolution before it and the gated norm after it.
//
// The recurrence runs token by token in float32, as its chunked form would make the bits depend on the chunk.
// A task is one value head of one sequence. It convolves its own copy of the queries and keys that it shares
// with other heads, so that no task waits for another.
#include "kernels/elementwise.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int kTokens = 32;  // that pass one strip of the matrix while it is in L1
constexpr int kRowsAhead = 16;
constexpr int kStripVectors = 4, kStrip = kStripVectors * kLanes;

struct Strip {
  Floats vectors[kStripVectors];
};

class Head {
 public:
  Head(Carver&& memory, const GatedDeltaOp& op)
      : op_(op), channels_(op.head_channels()), padded_dim_(round_up(op.value_dim, kStrip)) {
    state_ = memory.take<float>(op.head_floats() + kTokens * channels_);
    filter_ = memory.take<float>(op.taps * channels_);
    mixed_ = memory.take<float>(kTokens * channels_);
    read_ = memory.take<float>(kTokens * padded_dim_);
    bytes_ = memory.used();
  }

  size_t bytes() const { return bytes_; }

  void start(int head, int64_t source) {
    head_ = head;
    for (int tap = 0; tap < op_.taps; ++tap) take_channels(op_.filter[tap], filter_ + tap * channels_);
    if (source < 0) std::fill_n(state_, op_.head_floats(), 0.f);
    matrix_ = source < 0 ? state_ : in_slot(source);
    if (source >= 0) std::copy_n(matrix_ + op_.matrix_floats(), input_floats(), last_inputs());
  }

  // The first token's update reads the matrix where it lies and writes it to `slot`, so it is never copied.
  // With a slot of -1, the state is not kept.
  void advance(int64_t first_row, int64_t count, int64_t slot) {
    float* target = slot < 0 ? state_ : in_slot(slot);
    for (int64_t done = 0; done < count; done += kTokens) {
      advance_piece(first_row + done, std::min<int64_t>(kTokens, count - done), target);
    }
    if (slot >= 0) std::copy_n(last_inputs(), input_floats(), target + op_.matrix_floats());
  }

 private:
  float* last_inputs() const { return state_ + op_.matrix_floats(); }
  int input_floats() const { return (op_.taps - 1) * channels_; }

  // By at most kTokens rows.
  void advance_piece(int64_t first_row, int count, float* target) {
    convolve(first_row, count);
    float decays[kTokens], betas[kTokens];
    for (int i = 0; i < count; ++i) {
      const float* own = op_.steps[first_row + i] + head_;
      const float step = own[op_.value_heads] + op_.step_biases[head_];
      betas[i] = 1.f / (1.f + std::exp(-own[0]));
      // The floor keeps the state clear of subnormal numbers, which are slow.
      const float exponent = -op_.rates[head_] * (step > 20.f ? step : std::log1p(std::exp(step)));
      decays[i] = std::exp(std::max(exponent, -40.f));
    }
    for (int column = 0; column < op_.value_dim; column += kStrip) {
      const float* from = matrix_ + column * op_.key_dim;
      float* to = target + column * op_.key_dim;
      Strip recalled = recall(from, to);
      for (int i = 0; i < count - 1; ++i, from = to) {
        if (column == 0) ask_ahead(first_row + i);
        recalled = update<true>(i, column, decays[i], betas[i], recalled, from, to);
      }
      update<false>(count - 1, column, decays[count - 1], betas[count - 1], recalled, from, to);
    }
    matrix_ = target;
    for (int i = 0; i < count; ++i) write(first_row + i, read_ + i * padded_dim_);
  }

  float* in_slot(int64_t slot) const { return op_.states[slot] + head_ * op_.head_floats(); }

  // For this row's gates and output, and the channels of the next piece's row. Rows lie too far apart to be
  // foreseen.
  [[gnu::always_inline]] void ask_ahead(int64_t row) const {
    const int key_head = head_ / (op_.value_heads / op_.key_heads), dim = op_.key_dim,
              own = head_ * op_.value_dim;
    const float* later = op_.input[row + kTokens];
    prefetch(later + key_head * dim, dim);
    prefetch(later + (op_.key_heads + key_head) * dim, dim);
    prefetch(later + 2 * op_.key_heads * dim + own, op_.value_dim);
    prefetch(op_.input[row] + op_.channels() + own, op_.value_dim);
    prefetch(op_.output[row] + own, op_.value_dim);
  }

  // This head's query, key and value, out of all the channels.
  void take_channels(const float* all, float* out) const {
    const int key_head = head_ / (op_.value_heads / op_.key_heads), dim = op_.key_dim;
    std::copy_n(all + key_head * dim, dim, out);
    std::copy_n(all + (op_.key_heads + key_head) * dim, dim, out + dim);
    std::copy_n(all + 2 * op_.key_heads * dim + head_ * op_.value_dim, op_.value_dim, out + 2 * dim);
  }

  void convolve(int64_t first_row, int count) {
    float* inputs = last_inputs();  // the state's last ones, and the new ones after them
    for (int i = 0; i < count; ++i) {
      take_channels(op_.input[first_row + i], inputs + (op_.taps - 1 + i) * channels_);
      float* mixed = mixed_ + i * channels_;
      for (int channel = 0; channel < channels_; channel += kLanes) {
        const int left = channels_ - channel;
        Floats sum{};
        for (int tap = 0; tap < op_.taps; ++tap) {
          sum = fma(load_some(filter_ + tap * channels_ + channel, left),
                    load_some(inputs + (i + tap) * channels_ + channel, left), sum);
        }
        store_some(mixed + channel, times_sigmoid(sum, sum), left);
      }
      set_length(mixed, 1.f / std::sqrt(static_cast<float>(op_.key_dim)));
      set_length(mixed + op_.key_dim, 1.f);
    }
    std::memmove(inputs, inputs + count * channels_, input_floats() * sizeof(float));
  }

  void set_length(float* x, float length) const {
    const int dim = op_.key_dim;
    Floats squares{};
    for (int i = 0; i < dim; i += kLanes) squares += load_some(x + i, dim - i) * load_some(x + i, dim - i);
    const float scale = length / std::sqrt(sum_lanes(squares) + 1e-6f);
    for (int i = 0; i < dim; i += kLanes) store_some(x + i, load_some(x + i, dim - i) * scale, dim - i);
  }

  // S'k for the first token. The matrix is [strips, key_dim, kStrip].
  Strip recall(const float* strip, const float* target) const {
    const int dim = op_.key_dim;
    const float* key = mixed_ + dim;
    Strip sums{};
    for (int row = 0; row < dim; ++row) {
      prefetch(strip + (row + kRowsAhead) * kStrip, kStrip);
      prefetch(target + row * kStrip, kStrip);
#pragma GCC unroll 4
      for (int i = 0; i < kStripVectors; ++i) {
        sums.vectors[i] = fma(load(strip + row * kStrip + i * kLanes), splat(key[row]), sums.vectors[i]);
      }
    }
    return sums;
  }

  // S = decay S + beta k (v - decay S'k)', and then S'q. It gives the next token's S'k from the same pass.
  template <bool HasNext>
  Strip update(int token, int column, float decay, float beta, const Strip& recalled, const float* from,
               float* to) const {
    const int dim = op_.key_dim;
    const float *query = mixed_ + token * channels_, *key = query + dim, *value = key + dim + column;
    const float* next_key = HasNext ? key + channels_ : nullptr;
    Floats change[kStripVectors], read[kStripVectors] = {};
    Strip next{};
#pragma GCC unroll 4
    for (int i = 0; i < kStripVectors; ++i) {
      const int left = op_.value_dim - column - i * kLanes;
      change[i] =
          ((left > 0 ? load_some(value + i * kLanes, left) : Floats{}) - recalled.vectors[i] * decay) * beta;
    }
    for (int row = 0; row < dim; ++row) {
      const Floats key_part = splat(key[row]), query_part = splat(query[row]);
      const Floats next_part = splat(HasNext ? next_key[row] : 0.f);
#pragma GCC unroll 4
      for (int i = 0; i < kStripVectors; ++i) {
        const int at = row * kStrip + i * kLanes;
        const Floats updated = fma(key_part, change[i], load(from + at) * decay);
        store(to + at, updated);
        read[i] = fma(updated, query_part, read[i]);
        if constexpr (HasNext) next.vectors[i] = fma(updated, next_part, next.vectors[i]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kStripVectors; ++i) store(read_ + token * padded_dim_ + column + i * kLanes, read[i]);
    return next;
  }

  void write(int64_t row, float* read) const {
    const int dim = op_.value_dim;
    const float* gates = op_.input[row] + op_.channels() + head_ * dim;
    normalize(op_.norm, read, dim, read);
    for (int i = 0; i < dim; i += kLanes) {
      const Floats gate = load_some(gates + i, dim - i);
      store_some(op_.output[row] + head_ * dim + i, load(read + i) * times_sigmoid(gate, gate), dim - i);
    }
  }

  const GatedDeltaOp& op_;
  const int channels_, padded_dim_;
  int head_ = 0;
  const float* matrix_ = nullptr;  // as it stands: in a slot, or in `state_`
  float *state_, *filter_;
  float* mixed_;  // [kTokens, channels]: after the convolution
  float* read_;   // [kTokens, padded_dim]: from the matrix
  size_t bytes_;
};

}  // namespace

ScratchSize gated_delta_scratch(const GatedDeltaOp& op) { return {.each = Head(Carver(), op).bytes()}; }

void gated_delta(const GatedDeltaOp& op, std::span<const StateRun> runs, Member& member) {
  Head head(Carver(member.scratch()), op);
  member.share(op.value_heads * runs.size(), [&](int64_t task) {
    const StateRun& run = runs[task % runs.size()];
    head.start(task / runs.size(), run.source);
    int64_t done = 0;
    for (const StateSave& save : run.saves) {
      head.advance(run.first_row + done, save.tokens - done, save.slot);
      done = save.tokens;
    }
    head.advance(run.first_row + done, run.count - done, -1);
  });
}

}  // namespace foveal::FOVEAL_ISA
