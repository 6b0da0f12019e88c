// The kernels of the instruction set being compiled.
#pragma once

#include "ops.h"

namespace foveal::FOVEAL_ISA {

void pack(const Packed&, Rows<const float> source, int64_t first, int64_t count, Member&);
void pack_planes(const Packed&, Rows<const float> source, int64_t first, int64_t count, Member&);
void pack_codes(const Packed&, const CodedRows&, int64_t first, int64_t count, Member&);
void norm(const NormOp&, int64_t rows, Member&);
void linear(const LinearOp&, int64_t rows, std::span<const AdapterRun>, Member&);
void head(const HeadOp&, int64_t rows, Member&);
void attention(const AttentionOp&, Member&);
void paged_attention(const PagedAttentionOp&, std::span<const TokenRun>, Member&);
void rowwise(const RowwiseOp&, int64_t rows, Member&);
void grouped_linear(const LinearOp&, std::span<const RowGroup>, Member&);
void experts(const ExpertsOp&, int64_t rows, Member&);
void gated_delta(const GatedDeltaOp&, std::span<const StateRun>, Member&);
ScratchSize experts_scratch(const ExpertsOp&);
ScratchSize gated_delta_scratch(const GatedDeltaOp&);
ScratchSize linear_scratch(const LinearOp&);
ScratchSize head_scratch(const HeadOp&);
ScratchSize attention_scratch(const AttentionOp&);
ScratchSize paged_attention_scratch(const PagedAttentionOp&);
int64_t head_page_bytes(int head_dim);
int64_t multiply_in_cache(int64_t rounds);

extern const ByteKernels kByteKernels;
extern const InstructionSet kInstructionSet;

}  // namespace foveal::FOVEAL_ISA
