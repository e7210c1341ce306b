// Runs a package once for each byte that it reads, and answers with the result's first value.
//
//   serve PACKAGE THREADS INPUTS
//
// INPUTS is a tuple of tensors that torch.save wrote.
#include <ATen/Parallel.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torchplan/package.h>

#include <fstream>
#include <iostream>

int main(int, char** arguments) {
  at::set_num_threads(std::stoi(arguments[2]));
  std::ifstream file(arguments[3], std::ios::binary);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<at::Tensor> inputs;
  for (const c10::IValue& each : saved.toTupleRef().elements()) inputs.push_back(each.toTensor());
  const auto model = torchplan::load_package(arguments[1]);
  while (std::cin.get() != EOF) {
    std::cout << *model->run(inputs)[0].const_data_ptr<float>() << std::endl;
  }
}
