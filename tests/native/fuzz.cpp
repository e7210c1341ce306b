// Damages bundles and JSON files at random. Each must be refused, or load and run within its
// memory.
//
//   fuzz MINUTES FILE...
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iterator>
#include <random>
#include <sstream>

#include "executor/bundle.h"
#include "json.h"

using namespace torchplan;

namespace {

constexpr Index kMostFloats = 1 << 22;  // of a call that is run

std::mt19937 chance;

std::size_t below(std::size_t end) { return chance() % end; }

template <class Sequence>
void damage(Sequence& items, const Sequence& spares) {
  for (std::size_t changes = 1 + below(3); changes-- && items.size() > 1;) {
    const std::size_t at = below(items.size()), kind = below(20);
    if (kind == 0) items.erase(items.begin() + at);
    if (kind == 1) items.insert(items.begin() + at, spares[below(spares.size())]);
    if (kind == 2 && !below(20)) items.resize(at + 1);
    if (kind > 2) items[at] = kind < 12 ? spares[below(spares.size())] : items[below(items.size())];
  }
}

void visit(const Json& value) {
  for (const Json& item : value.items()) {
    try {
      visit(item), item.integers();
    } catch (const std::runtime_error&) {
    }
  }
}

void try_json(std::string text) {
  damage(text, std::string("\"\\u{}[],:-.e0 \xEF\xBB\xBF\0D8", 21));
  const std::vector<char> exact(text.begin(), text.end());  // with no zero after it
  visit(Json::parse({exact.data(), exact.size()}));
}

std::string damaged_bundle(const std::string& whole) {
  const std::size_t end = whole.find('\0');
  std::istringstream stream(whole.substr(0, end));
  std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  damage(words, {"0",
                 "1",
                 "2",
                 "3",
                 "-1",
                 "7",
                 "64",
                 "1000",
                 "16777216",
                 "$0",
                 "$1",
                 "1p40",
                 "1p-1",
                 "winograd6",
                 "winograd2_row",
                 "winograd_strided",
                 "winograd3_stem",
                 "strassen",
                 "transposed",
                 "depthwise_transposed",
                 "strassen_product",
                 "weights4",
                 "banded"});
  std::string text;
  for (const std::string& word : words) text += word + " ";
  text.resize((text.size() / 64 + 1) * 64);
  return text + whole.substr((end / 64 + 1) * 64);
}

void try_bundle(const std::string& whole) {
  const std::string text = damaged_bundle(whole);
  const std::vector<char> bytes(text.begin(), text.end());
  const KernelSet* const* sets = runnable_kernel_sets();
  Bundle bundle(bytes.data(), bytes.size(), *sets[sets[1] ? below(2) : 0]);
  const Threads alone = {nullptr, int(1 + below(3))};
  std::vector<Index> sizes = {Index(1 + below(3)), Index(1 + below(9))};
  sizes.resize(whole.find(" attention ") == whole.npos ? 1 : 2);
  const auto call = bundle.call_for(sizes, alone);
  if (!call) throw std::invalid_argument("no program");
  std::vector<std::vector<char>> tensors;
  std::vector<float*> arguments;
  for (const auto* layouts : {&call->inputs, &call->outputs}) {
    for (const TensorLayout& it : *layouts) {
      Index count = it.element == Element::kIndex ? 8 : it.element == Element::kBool ? 1 : 4;
      for (const Index size : it.sizes) count *= size;
      if (count > kMostFloats) return;
      arguments.push_back(reinterpret_cast<float*>(tensors.emplace_back(count).data()));
    }
  }
  if (call->scratch_floats(alone.count) > kMostFloats) return;
  std::vector<float> scratch(call->scratch_floats(alone.count));
  call->run(arguments.data(), scratch.data(), alone);
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<std::string> files;
  for (int at = 2; at < count; ++at) {
    std::ifstream file(arguments[at], std::ios::binary);
    files.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::duration<double>(60 * std::stod(arguments[1]));
  long tried[2] = {}, accepted[2] = {};
  while (Clock::now() < end) {
    const std::string& file = files[below(files.size())];
    const bool is_json = file[0] == '{';
    try {
      ++tried[is_json], is_json ? try_json(file) : try_bundle(file), ++accepted[is_json];
    } catch (const std::logic_error&) {
    } catch (const std::runtime_error&) {
    }
  }
  std::printf("%ld bundles, of which %ld ran. %ld JSON files, of which %ld were read.\n", tried[0],
              accepted[0], tried[1], accepted[1]);
  return !(accepted[0] && accepted[1]);
}
