# torchplan_core: the executor, and the kernels once for each instruction set, with no Python and no torch.
set(TORCHPLAN_SANITIZE OFF CACHE STRING "Build with a sanitizer: thread, or ON for addresses")
option(TORCHPLAN_WIDE "Give the baseline kernels AVX-512's geometry, for tests" OFF)

file(GLOB executor_sources CONFIGURE_DEPENDS executor/*.cpp)
add_library(torchplan_core STATIC isa.cpp memory.cpp system.cpp ${executor_sources})
target_compile_options(torchplan_core PRIVATE -Wall $<$<CONFIG:>:-O2>)
target_include_directories(torchplan_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(torchplan_core PUBLIC cxx_std_17)
set_target_properties(torchplan_core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
if(TORCHPLAN_SANITIZE)
  string(REPLACE ON address sanitizer ${TORCHPLAN_SANITIZE})
  set(sanitize -fsanitize=${sanitizer} -fno-omit-frame-pointer -O1)  # -O3 takes ten minutes
  target_compile_options(torchplan_core PUBLIC ${sanitize})
  target_link_options(torchplan_core PUBLIC ${sanitize})
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)

function(add_kernel_set isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_compile_features(kernels_${isa} PRIVATE cxx_std_17)
  target_compile_definitions(kernels_${isa} PRIVATE TORCHPLAN_ISA=${isa})
  # Without contraction the compiler emits no fused multiply-adds.
  target_compile_options(kernels_${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-exceptions -Wall -Wextra
                         -Wno-psabi ${sanitize} ${ARGN})
  set_target_properties(kernels_${isa} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_sources(torchplan_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernel_set(baseline $<$<BOOL:${TORCHPLAN_WIDE}>:-DTORCHPLAN_WIDE>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel_set(avx2 -mavx2 -mfma -mf16c $<$<CXX_COMPILER_ID:GNU>:-mtune=haswell>)
  add_kernel_set(avx512 -mavx512f -mavx512bw -mfma $<$<CXX_COMPILER_ID:GNU>:-mtune=skylake-avx512>)
endif()
