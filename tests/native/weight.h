// A matrix to test with.
#pragma once

#include "harness.h"
#include "inputs.h"

namespace foveal::testing {

// A matrix in both its forms.
struct Weight {
  Table floats;
  Packed packed;
  std::vector<int16_t> values, gains;
  std::vector<float> scales;

  Weight(const InstructionSet& kernels, Table table, int bits = 16, bool rotated = false)
      : floats(std::move(table)),
        packed{.outputs = floats.rows,
               .inputs = floats.width,
               .columns = kernels.columns,
               .bits = bits == 15 ? 16 : bits,
               .rotated = rotated ? kernels.bytes : nullptr,
               .headroom = bits == 15},
        values(packed.panels() * packed.panel_words()),
        gains(bits == 4 ? ceil_div(packed.outputs, kBand) * packed.padded_inputs() : 0),
        scales(packed.panels() * packed.columns * packed.scales_a_column()) {
    packed.values = values.data();
    packed.scales = scales.data();
    packed.gains = bits == 4 ? gains.data() : nullptr;
    Threads(2, {}).run([&](Member& member) { kernels.pack(packed, floats.in(), 0, floats.rows, member); });
  }
  Weight(const Weight&) = delete;
};

}  // namespace foveal::testing
