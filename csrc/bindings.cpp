// The module foveal.ops._native. `make lint` generates its type stub.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "ggml_blocks.h"
#include "peak.h"
#include "program.h"
#include "self_check.h"

using namespace foveal;
using namespace nb::literals;

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // an engine may well outlive the interpreter's last collection
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("BAND_ROWS") = kBand;

  nb::enum_<Activation>(module, "Activation")
      .value("NONE", Activation::kNone)
      .value("SILU", Activation::kSilu)
      .value("GELU", Activation::kGelu)
      .value("GELU_TANH", Activation::kGeluTanh)
      .value("QUICK_GELU", Activation::kQuickGelu);

  nb::class_<InstructionSet>(module, "InstructionSet")
      .def_prop_ro("name", [](const InstructionSet& kernels) { return kernels.name; })
      .def_ro("columns", &InstructionSet::columns)
      .def("multiplies_bytes_rightly", multiplies_bytes_rightly)
      .def("head_page_bytes", [](const InstructionSet& kernels, int dim) {
        require(dim >= 1 && dim <= kMaxHeadDim, "a head has at least 1 and at most 512 dimensions");
        return kernels.head_page_bytes(dim);
      });
  module.def("supported_instruction_sets", supported_instruction_sets, nb::rv_policy::reference);

  module.def("measure_limits", measure_limits);

  // Outputs are never converted: a kernel would fill the copy.
  const auto output = "output"_a.noconvert();
  module.def("rotation", rotation, "positions"_a, "frequencies"_a, "axes"_a, output);

  module.def("unpack_ggml_blocks", unpack_ggml_blocks, "type"_a, "data"_a, "rows"_a, "codes"_a.noconvert(),
             "scales"_a.noconvert(), "offsets"_a.noconvert().none(), "threads"_a);

  nb::class_<Slabs>(module, "Slabs").def(nb::init<int>(), "threads"_a = 1);

  nb::class_<Matrix>(module, "Matrix")
      .def(nb::init<const InstructionSet&, Slabs&, int64_t, int64_t, int, bool, int>(), "kernels"_a,
           "slabs"_a, "outputs"_a, "inputs"_a, "bits"_a, "rotated"_a = false, "code_run"_a = 0)
      .def(nb::init<const std::vector<Matrix>&>(), "parts"_a)
      .def_static("bytes", &Matrix::bytes, "kernels"_a, "outputs"_a, "inputs"_a, "bits"_a,
                  "rotated"_a = false, "code_run"_a = 0)
      .def("write_rows", &Matrix::write_rows)
      .def("write_codes", &Matrix::write_codes, "first"_a, "codes"_a, "scales"_a, "offsets"_a.none(),
           "threads"_a)
      .def("read_rows", &Matrix::read_rows, "indices"_a, output);

  nb::class_<Sequences>(module, "Sequences")
      .def(nb::init<const std::vector<int64_t>&, const std::vector<int64_t>&,
                    std::vector<std::vector<int32_t>>, const std::vector<Pairs>&,
                    const std::vector<StateSlots>&>(),
           "starts"_a, "counts"_a, "pages"_a, "spans"_a = nb::tuple(), "states"_a = nb::tuple());

  nb::class_<AttentionKind>(module, "AttentionKind")
      .def(nb::init<int64_t, int, bool, bool, bool, bool, bool>(), "window"_a, "unrotated"_a,
           "adjacent_pairs"_a, "gated"_a, "shared"_a, "keys_are_values"_a, "sees_spans"_a);

  nb::class_<DeltaShape>(module, "DeltaShape")
      .def(nb::new_(&checked_delta_shape))
      .def_prop_ro("state_floats",
                   [](const DeltaShape& shape) { return shape.value_heads * shape.head_floats(); });

  nb::class_<Experts>(module, "Experts").def(nb::init<std::vector<std::tuple<Matrix, Matrix, Matrix>>>());

  nb::class_<Adapter>(module, "Adapter")
      .def(nb::init<const std::vector<std::tuple<int64_t, Matrix, Matrix>>&,
                    const std::vector<std::tuple<int64_t, Vector>>&>(),
           nb::arg("updates"), nb::arg("scales") = nb::tuple());

  nb::class_<TimedRehearsal>(module, "Rehearsal").def(nb::init<>()).def_ro("loops", &TimedRehearsal::loops);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const InstructionSet&>())
      .def("norm", &Program::norm, "input"_a, output, "norm"_a)
      .def("linear", &Program::linear, "input"_a, output, "weight"_a, "bias"_a.none(), "norm"_a.none(),
           "activation"_a, "up"_a.none(), "up_bias"_a.none(), "residual"_a.none(), "site"_a, "up_site"_a)
      .def("head", &Program::head, "input"_a, output, "weight"_a, "count"_a)
      .def("attention", &Program::attention, "query"_a, "key"_a, "value"_a, output, "heads"_a,
           "query_lengths"_a, "key_lengths"_a, "rotation"_a.none(), "in_bytes"_a = false)
      .def("paged_attention", &Program::paged_attention, "qkv"_a, output, "cache"_a.noconvert(), "heads"_a,
           "kv_heads"_a, "rotation"_a, "query_norm"_a.none(), "key_norm"_a.none(),
           "value_norm"_a.none() = nb::none(), "kind"_a = AttentionKind())
      .def("rowwise", &Program::rowwise, "input"_a, output, "norm"_a.none(), "activation"_a,
           "factor"_a.none(), "residual"_a.none(), "scale"_a, "cap"_a)
      .def("experts", &Program::experts, "input"_a, output, "scores"_a, "experts"_a, "chosen"_a, "norm"_a,
           "activation"_a, "expert_scales"_a.none(), "shared"_a.none(), "residual"_a.none())
      .def("gated_delta", &Program::gated_delta, "input"_a, "steps"_a, output, "states"_a.noconvert(),
           "shape"_a, "filter"_a, "rates"_a, "step_biases"_a, "norm"_a)
      .def("short_convolution", &Program::short_convolution, "input"_a, output, "states"_a.noconvert(),
           "filter"_a)
      .def("run", &Program::run, "rows"_a, "sequences"_a.none(), "adapters"_a, "threads"_a,
           "rehearsal"_a.none() = nb::none());
}
