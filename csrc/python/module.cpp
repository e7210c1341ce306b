#include "module.h"

NB_MODULE(_core, module) {
  using namespace torchplan;
  nb::set_leak_warnings(false);  // kernel sets are static, and live until the process ends
  bind_kernels(module);
  bind_attention(module);
  bind_training(module);
  bind_programs(module);
  bind_guards(module);
}
