# Included in the build of the examples, so that the library is compiled once.
add_executable(driver ${CMAKE_CURRENT_LIST_DIR}/driver.cpp)
target_include_directories(driver PRIVATE ${CMAKE_CURRENT_SOURCE_DIR}/../src ${CMAKE_CURRENT_SOURCE_DIR}/../../csrc)
target_link_libraries(driver PRIVATE torchplan::torchplan)
