#include "kernels/table.h"

#include "kernels/tile.h"

#define FOVEAL_QUOTE(name) #name
#define FOVEAL_NAME(name) FOVEAL_QUOTE(name)

namespace foveal::FOVEAL_ISA {

constinit const InstructionSet kInstructionSet = {
    .name = FOVEAL_NAME(FOVEAL_ISA),
    .columns = kColumns,
    .pack = pack,
    .pack_codes = pack_codes,
    .norm = norm,
    .linear = linear,
    .head = head,
    .attention = attention,
    .paged_attention = paged_attention,
    .rowwise = rowwise,
    .experts = experts,
    .gated_delta = gated_delta,
    .experts_scratch = experts_scratch,
    .gated_delta_scratch = gated_delta_scratch,
    .linear_scratch = linear_scratch,
    .head_scratch = head_scratch,
    .attention_scratch = attention_scratch,
    .paged_attention_scratch = paged_attention_scratch,
    .head_page_bytes = head_page_bytes,
    .multiply_in_cache = multiply_in_cache,
    .bytes = &kByteKernels,
};

}  // namespace foveal::FOVEAL_ISA
