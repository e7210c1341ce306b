// Attention: scans the mask, and takes the way that suits the number of queries.
#include "attention.h"

#include "kernels.h"

namespace torchplan::TORCHPLAN_ISA {
namespace {

// With a query in each lane, it takes more than half a vector of them to pay.
const AttentionPath& path_for(const AttentionShape& shape) {
  return 2 * shape.queries <= kLanes ? kFewQueries : kManyQueries;
}

bool is_empty(const AttentionShape& shape) {
  return !(shape.batch && shape.heads && shape.queries && shape.value_depth);
}

Index workspace_size(const AttentionShape& shape, int threads) {
  if (is_empty(shape)) return 0;
  return Mask::workspace_size(shape) + path_for(shape).workspace_size(shape, threads);
}

void run(const AttentionShape& shape, const AttentionOperands& operands, Threads threads) {
  if (is_empty(shape)) return;
  const Mask mask(shape, operands, threads);
  path_for(shape).run(shape, operands, mask, operands.workspace + Mask::workspace_size(shape),
                      threads);
}

}  // namespace

const AttentionKernel kAttention = {workspace_size, run};

}  // namespace torchplan::TORCHPLAN_ISA
