cmake_minimum_required(VERSION 3.18...3.30)
project(torchplan_cpp LANGUAGES CXX)

# A project that has called find_package(Torch) has the target `torch`. Otherwise the libraries are
# found directly, because that package wants a CUDA toolkit wherever libtorch was built with CUDA.
if(TARGET torch)
  set(libtorch torch)
else()
  find_path(TORCHPLAN_TORCH_INCLUDE torch/csrc/inductor/aoti_package/model_package_loader.h
            HINTS ${Torch_DIR}/../../../include)
  if(NOT TORCHPLAN_TORCH_INCLUDE)
    message(FATAL_ERROR "torchplan needs libtorch 2.11 or later. Add its folder to "
                        "CMAKE_PREFIX_PATH: `python -m torchplan.cmake` prints a value that has it.")
  endif()
  add_library(torchplan_libtorch INTERFACE)
  target_include_directories(torchplan_libtorch SYSTEM INTERFACE ${TORCHPLAN_TORCH_INCLUDE}
                             ${TORCHPLAN_TORCH_INCLUDE}/torch/csrc/api/include)
  foreach(name torch torch_cpu c10)
    find_library(TORCHPLAN_LIBRARY_${name} ${name} PATHS ${TORCHPLAN_TORCH_INCLUDE}/../lib
                 NO_DEFAULT_PATH REQUIRED)
    target_link_libraries(torchplan_libtorch INTERFACE ${TORCHPLAN_LIBRARY_${name}})
  endforeach()
  set(libtorch torchplan_libtorch)
endif()

add_subdirectory(../csrc core)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
add_library(torchplan SHARED ${sources})
add_library(torchplan::torchplan ALIAS torchplan)
target_include_directories(torchplan PUBLIC include)
target_compile_features(torchplan PUBLIC cxx_std_20)
target_compile_options(torchplan PRIVATE -Wall -fno-math-errno $<$<CONFIG:>:-O2>)
target_link_libraries(torchplan PUBLIC ${libtorch} PRIVATE torchplan_core ${CMAKE_DL_LIBS})
if(TORCHPLAN_SANITIZE)  # which those who link it need too
  target_link_libraries(torchplan PUBLIC torchplan_core)
endif()
# Most of the time goes to libtorch's headers, so they are read once.
set_target_properties(torchplan PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(NOT APPLE)
  # Loading the library registers the operators, even in a program that calls nothing in it.
  target_link_options(torchplan PUBLIC LINKER:--no-as-needed)
endif()
