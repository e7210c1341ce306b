# The core's kernels with no Python, so that they can be cross-compiled and run under an emulator.
cmake_minimum_required(VERSION 3.18...3.30)
project(torchplan_selftest LANGUAGES CXX)

add_subdirectory(../../csrc core)
add_executable(selftest selftest.cpp)
target_compile_options(selftest PRIVATE -O2 -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(selftest PRIVATE torchplan_core)

add_executable(fuzz EXCLUDE_FROM_ALL fuzz.cpp ../../cpp/src/json.cpp)
target_include_directories(fuzz PRIVATE ../../cpp/include ../../cpp/src)
target_compile_features(fuzz PRIVATE cxx_std_20)
target_compile_options(fuzz PRIVATE -O1 -Wall -Wextra)
target_link_libraries(fuzz PRIVATE torchplan_core)

find_package(Threads REQUIRED)
add_executable(threads EXCLUDE_FROM_ALL threads.cpp)
target_compile_options(threads PRIVATE -O1 -Wall -Wextra)
target_link_libraries(threads PRIVATE torchplan_core Threads::Threads)
