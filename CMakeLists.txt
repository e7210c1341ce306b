cmake_minimum_required(VERSION 3.18...3.30)
project(torchplan LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(csrc)
# The guards run in every call, so it is built for speed.
file(GLOB module_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
nanobind_add_module(_core NOMINSIZE NOSTRIP ${module_sources})
target_compile_options(_core PRIVATE -fno-math-errno)
target_link_libraries(_core PRIVATE torchplan_core)
install(TARGETS _core LIBRARY DESTINATION torchplan/native)

# The C++ package is built by its users, against their own libtorch.
install(DIRECTORY cpp csrc DESTINATION torchplan)
