#include "kernels.h"
#include "pointwise.h"
#include "transpose.h"

namespace torchplan::TORCHPLAN_ISA {

extern const KernelSet kKernels;
// At compile time: no code of an instruction set may run before it is known to be there.
constexpr KernelSet kKernels = [] {
  KernelSet set = {};
  set.isa = kIsaName;
  set.winograd2 = &kWinograd2, set.winograd2_row = &kWinograd2Row;
  set.winograd4 = &kWinograd4, set.winograd4_row = &kWinograd4Row;
  set.winograd6 = &kWinograd6, set.winograd6_row = &kWinograd6Row;
  set.winograd_five = &kWinogradFive, set.winograd_strided = &kWinogradStrided;
  set.winograd3_stem = &kWinograd3Stem, set.winograd5_stem = &kWinograd5Stem;
  set.strassen = &kStrassen;
  set.direct = &kDirect, set.transposed = &kTransposed;
  set.depthwise = &kDepthwise, set.depthwise_transposed = &kDepthwiseTransposed;
  set.winograd2_gradient = &kWinograd2Gradient, set.winograd2_row_gradient = &kWinograd2RowGradient;
  set.winograd4_gradient = &kWinograd4Gradient, set.winograd4_row_gradient = &kWinograd4RowGradient;
  set.winograd6_gradient = &kWinograd6Gradient, set.winograd6_row_gradient = &kWinograd6RowGradient;
  set.direct_gradient = &kDirectGradient, set.depthwise_gradient = &kDepthwiseGradient;
  set.pool = pool, set.unpool = unpool;
  set.pool_planes_workspace_size = pool_planes_workspace_size, set.pool_planes = pool_planes;
  set.banded = &kBanded;
  set.fused_layer = &kFusedLayer, set.attention_training = &kAttentionTraining;
  set.draw_flags = draw_flags, set.recurrent = &kRecurrent;
  set.gather = gather_all, set.transpose = transpose, set.checksum = checksum;
  set.elementwise = elementwise, set.interleave = interleave;
  set.resize = resize, set.layer_norm = layer_norm, set.look_up = look_up;
  set.functions = kFunctions, set.apply_function = apply_function;
  set.attention = &kAttention, set.rotate = rotate;
  set.product = &kProduct, set.strassen_product = &kStrassenProduct;
  set.int16 = &kInt16, set.int16_vnni = &kInt16Vnni, set.int8 = &kInt8, set.int8_vnni = &kInt8Vnni;
  set.weights8 = &kWeights8, set.weights4 = &kWeights4, set.bfloat16 = &kBfloat16;
  return set;
}();

}  // namespace torchplan::TORCHPLAN_ISA
