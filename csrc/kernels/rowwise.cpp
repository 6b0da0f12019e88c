// Norms, and the arithmetic on rows that no matmul takes in.
#include "kernels/elementwise.h"
#include "kernels/table.h"

namespace foveal::FOVEAL_ISA {

void norm(const NormOp& op, int64_t rows, Member& member) {
  member.share(rows, [&](int64_t row) { normalize(op.norm, op.input[row], op.width, op.output[row]); });
}

void rowwise(const RowwiseOp& op, int64_t rows, Member& member) {
  member.share(rows, [&](int64_t row) {
    const float* x = op.input[row];
    if (op.norm.weight) {
      normalize(op.norm, x, op.width, op.output[row]);
      x = op.output[row];
    }
    for (int64_t i = 0; i < op.width; i += kLanes) {
      const int64_t left = op.width - i;
      Floats y = activate(op.activation, load_some(x + i, left));
      if (op.factor) y *= load_some(op.factor[row] + i, left);
      if (op.residual) y += load_some(op.residual[row] + i, left);
      y *= op.scale;
      // tanh u = 2 sigmoid(2u) - 1
      if (op.cap != 0) y = times_sigmoid(splat(2 * op.cap), y * (2 / op.cap)) - op.cap;
      store_some(op.output[row] + i, y, left);
    }
  });
}

}  // namespace foveal::FOVEAL_ISA
