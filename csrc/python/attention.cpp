#include "module.h"

namespace torchplan {

void bind_attention(nb::module_&) {}

}  // namespace torchplan
