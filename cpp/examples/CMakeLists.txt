cmake_minimum_required(VERSION 3.18...3.30)
project(torchplan_examples LANGUAGES CXX)

find_package(torchplan REQUIRED)

foreach(example classify handwritten lstm)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE torchplan::torchplan)
endforeach()
