// Checks the trailer that torchplan.compiling.trailer puts at the end of a package.
#include <sys/utsname.h>
#include <torchplan/package.h>

#include <array>
#include <fstream>
#include <set>
#include <sstream>

#include "problem.h"

namespace torchplan {
namespace {

constexpr std::string_view kTrailerMark = "torchplan-seal ";
constexpr std::streamoff kLongestTrailer = 4096;
constexpr std::int64_t kPackageFormat = 2;

std::uint32_t crc32_of(std::istream& file, std::streamoff bytes) {
  std::array<std::uint32_t, 256> table;
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xEDB88320;
  }
  std::uint32_t crc = ~0u;
  std::vector<char> block(1 << 20);
  for (file.seekg(0); bytes > 0 && file; bytes -= file.gcount()) {
    file.read(block.data(), std::min<std::streamoff>(bytes, block.size()));
    for (std::streamsize at = 0; at < file.gcount(); ++at) {
      crc = crc >> 8 ^ table[(crc ^ block[at]) & 0xFF];
    }
  }
  return ~crc;
}

// Empty where the system does not say.
std::set<std::string> processor_features() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (!line.starts_with("flags") && !line.starts_with("Features")) continue;
    std::erase(line, '_');
    std::istringstream words(line);
    return {std::istream_iterator<std::string>(words), {}};
  }
  return {};
}

void check_processor(const Json& trailer) {
  utsname system;
  const std::set<std::string> features = processor_features();
  std::string lacking;
  for (const Json& feature : trailer["needs"].items()) {
    if (!features.empty() && !features.contains(feature.text()))
      lacking += c10::str(" ", feature.text());
  }
  if (uname(&system) == 0 && trailer["machine"].text() != system.machine) {
    lacking = c10::str(" ", trailer["machine"].text());
  }
  if (!lacking.empty()) {
    throw Error("it was built for instructions that this processor lacks:" + lacking +
                ". Export the model on a machine like this one");
  }
}

void check_trailer(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();
  std::string tail(std::clamp<std::streamoff>(size, 0, kLongestTrailer), '\0');
  const std::streamoff start = size - std::ssize(tail);
  if (!file.seekg(start).read(tail.data(), std::ssize(tail))) throw Error("it cannot be read");
  const std::size_t mark = tail.rfind(kTrailerMark);
  if (mark == std::string::npos) {
    throw Error("it is cut short, or torchplan.export did not write it");
  }
  const Json trailer = Json::parse(tail.substr(mark + kTrailerMark.size()));
  if (trailer["format"].integer() > kPackageFormat) {
    throw Error("it is from a later torchplan. Build against the one that exported it");
  }
  if (trailer["crc32"].integer(-1) != crc32_of(file, start + mark)) {
    throw Error("it is damaged. Copy or export it again");
  }
  check_processor(trailer);
}

using Loader = torch::inductor::AOTIModelPackageLoader;

Json metadata(Loader& loader, const std::string& key) {
  const auto all = loader.get_metadata();
  return Json::parse(all.contains(key) ? all.at(key) : "[]");
}

void warm_up(Loader& loader) {
  const Json inputs = metadata(loader, "torchplan.warm_up");
  std::vector<at::Tensor> zeros;
  for (const Json& it : inputs.items()) {
    const auto options = at::device(it["device"].text()).dtype(dtype_named(it["dtype"].text()));
    zeros.push_back(at::zeros(it["sizes"].integers(), options));
  }
  if (!zeros.empty()) loader.run(zeros);
}

}  // namespace

std::unique_ptr<Loader> load_package(const std::string& path) { return load_package(path, {}); }

std::unique_ptr<Loader> load_package(const std::string& path, const PackageOptions& options) try {
  if (options.runners < 1) throw Error("it needs one runner or more");
  check_trailer(path);
  auto loader = std::make_unique<Loader>(path, "model", false, options.runners);
  if (options.warm_up) warm_up(*loader);
  return loader;
} catch (const std::exception& cause) {
  throw Error("Cannot load the package '" + path + "': " + cause.what() + ".");
}

std::string report(Loader& loader) {
  const Json choices = metadata(loader, "torchplan.choices");
  std::string lines;
  for (const Json& it : choices.items()) {
    const std::string name = it["candidate"].text(), reason = it["reason"].text();
    lines += c10::str(it["layer"].text(), ": ", it["problem"].text(), ": ",
                      reason.empty() ? name : "torch, not " + name + " (" + reason + ")", "\n");
  }
  return lines;
}

}  // namespace torchplan
