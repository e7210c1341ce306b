// Loads what torchplan.export wrote.
#pragma once

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torchplan/error.h>

#include <memory>
#include <string>

namespace torchplan {

// libtorch's own loader, once it is sure that the file is whole and that this processor can run it.
std::unique_ptr<torch::inductor::AOTIModelPackageLoader> load_package(const std::string& path);

struct PackageOptions {
  // Packs the weights and checks their kernels now, by a run on zeros, and not in the first
  // request.
  bool warm_up = true;
  int runners = 1;  // how many threads can be in the package at once
};

std::unique_ptr<torch::inductor::AOTIModelPackageLoader> load_package(const std::string& path,
                                                                      const PackageOptions&);

// A line for each of the plan's choices: its layer, its call, and what runs it in the package.
std::string report(torch::inductor::AOTIModelPackageLoader&);

}  // namespace torchplan
