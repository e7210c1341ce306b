#include "catalog.h"

#include <algorithm>
#include <stdexcept>

namespace torchplan {
namespace {

using K = KernelSet;
using std::to_string;

constexpr Limits kPlain = {}, kGrouped = {0, 0, 0, true, true, Groups::kAny};
constexpr Limits kEachChannel = {0, 0, 0, true, true, Groups::kDepthwise};
constexpr Limits kInParts = {0, 0, 1, false}, kRows = {1, 1, 1, true, false};
constexpr Limits kStem = {5, 8, 2, false, true, Groups::kOne, 1, 32};
constexpr Gathers kNever = Gathers::kNever, kAlways = Gathers::kAlways;

constexpr KernelInfo winograd(std::string_view name, const ConvKernel* K::* in_set, Limits limits) {
  return {name, in_set, limits, kAlways, true, true};
}
constexpr KernelInfo narrow(std::string_view name, const ConvKernel* K::* in_set, float error) {
  return {name, in_set, kPlain, kAlways, false, false, false, error};
}

constexpr KernelInfo kKernels[] = {
    winograd("winograd2", &K::winograd2, kInParts),
    winograd("winograd4", &K::winograd4, kInParts),
    winograd("winograd6", &K::winograd6, kInParts),
    winograd("winograd2_row", &K::winograd2_row, kInParts),
    winograd("winograd4_row", &K::winograd4_row, kInParts),
    winograd("winograd6_row", &K::winograd6_row, kInParts),
    winograd("winograd_five", &K::winograd_five, {4, 5, 1, false}),
    winograd("winograd_strided", &K::winograd_strided, {3, 3, 2, false}),
    {"winograd3_stem", &K::winograd3_stem, kStem, kNever, false, true},
    {"winograd5_stem", &K::winograd5_stem, kStem, kNever, false, true},
    {"strassen", &K::strassen, {1, 1, 0, true, false, Groups::kOne, 32}, Gathers::kPointwise},
    {"direct", &K::direct, kGrouped, Gathers::kPointwise, false, true},
    {"transposed", &K::transposed, kGrouped, kNever, false, false, true},
    {"depthwise", &K::depthwise, kEachChannel},
    {"depthwise_transposed", &K::depthwise_transposed, kEachChannel, kNever, false, false, true},
    {"product", &K::product, kRows},
    {"strassen_product", &K::strassen_product, kRows},
    narrow("int16", &K::int16, 1e-2f),
    narrow("int16_vnni", &K::int16_vnni, 1e-2f),
    narrow("bfloat16", &K::bfloat16, 5e-2f),
    narrow("int8", &K::int8, 0.15f),
    narrow("int8_vnni", &K::int8_vnni, 0.15f),
    narrow("weights8", &K::weights8, 0.1f),
    narrow("weights4", &K::weights4, 0.5f)};

enum class Layers { kConvolutions, kLinear, kBoth };

struct Candidate {
  std::string name;
  std::string kernel;
  Blocking blocking;
  Layers layers = Layers::kConvolutions;
};

const std::vector<Candidate>& candidates() {
  static const std::vector<Candidate> all = [] {
    constexpr Blocking kSmall = Blocking::kSmall, kLarge = Blocking::kLarge,
                       kShared = Blocking::kShared;
    std::vector<Candidate> list = {
        {"depthwise", "depthwise", kLarge},
        {"direct.pixels", "direct", kLarge},
        {"direct.channels", "direct", kShared},
        {"strassen.pixels", "strassen", kLarge},
        {"strassen.channels", "strassen", kShared},
        {"winograd.stem.f3", "winograd3_stem", kSmall},
        {"winograd.stem.f5", "winograd5_stem", kSmall},
        {"winograd.parts.small", "winograd4", kSmall},
        {"winograd.parts.shared", "winograd4", kShared},
        {"gemm.adaptive", "product", kShared, Layers::kLinear},
        {"strassen.linear", "strassen_product", kShared, Layers::kLinear},
        {"gemm.rows", "direct", kLarge, Layers::kLinear},
        {"gemm.columns", "direct", kShared, Layers::kLinear},
        {"int8.vnni", "int8_vnni", kShared, Layers::kBoth}};
    for (const std::string format : {"int16", "bfloat16", "int8", "weights8", "weights4"})
      list.push_back({format + ".gemm", format, kShared, Layers::kBoth});
    for (const auto& [tile, kernel] : {std::pair{"f4", "4"},
                                       {"f2", "2"},
                                       {"f6", "6"},
                                       {"five", "_five"},
                                       {"strided", "_strided"}}) {
      for (const auto& [variant, blocking] :
           {std::pair{"large", kLarge}, {"small", kSmall}, {"shared", kShared}}) {
        const std::string family = "winograd";
        list.push_back({family + "." + tile + "." + variant, family + kernel, blocking});
      }
    }
    return list;
  }();
  return all;
}

bool is(Extent both, Index value) { return both.h == value && both.w == value; }

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

std::string as_filter(Extent sides, int rank) {
  return (rank == 1 ? "" : to_string(sides.h) + "x") + to_string(sides.w);
}

std::string as_option(Extent sides, int rank) {
  return as_filter(sides, sides.h == sides.w ? 1 : rank);
}

std::string needs(const std::string& wanted, const std::string& actual) {
  return "needs " + wanted + ", got " + actual;
}

std::string needs_taps(Index fewest, Index most, Extent filter, int rank) {
  const std::string range = to_string(fewest) + (fewest < most ? " to " + to_string(most) : "");
  return needs(most == 1 ? "a filter of 1x1" : "a filter with " + range + " taps on a side",
               as_filter(filter, rank));
}

// The kernels take any filter in parts, and each candidate is for some sizes only.
void add_tile_refusals(bool in_parts, Extent filter, int rank, std::vector<std::string>& found) {
  constexpr Index kMostTaps = 15;
  const Index taps = std::max(filter.h, filter.w);
  if (in_parts && !(3 < taps && taps <= kMostTaps)) {
    found.insert(found.begin(), needs_taps(4, kMostTaps, filter, rank));
  } else if (!in_parts && !(filter.w == 3 && (filter.h == 3 || filter.h == 1))) {
    found.insert(found.begin(),
                 needs("a " + as_filter({3, 3}, rank) + " filter", as_filter(filter, rank)));
  }
}

}  // namespace

bool KernelInfo::gathers_on(const ConvShape& s) const {
  const bool pointwise = is(s.filter, 1) && is(s.stride, 1) && is(s.padding, 0);
  return gathers == kAlways || (gathers == Gathers::kPointwise && pointwise);
}

const KernelInfo& kernel_named(std::string_view name) {
  for (const KernelInfo& info : kKernels) {
    if (info.name == name) return info;
  }
  throw std::invalid_argument("unknown convolution kernel");
}

const KernelInfo& info_of(const ConvKernel* kernel) {
  for (const KernelSet* const* set = runnable_kernel_sets(); *set; ++set) {
    for (const KernelInfo& info : kKernels) {
      if ((*set)->*info.in_set == kernel) return info;
    }
  }
  throw std::invalid_argument("unknown convolution kernel");
}

const KernelInfo& runnable_form(const KernelInfo& info, const KernelSet& set) {
  const auto [vnni, bfloat16] = extensions_of(set);
  const bool lacks = (info.name == "int8_vnni" && !vnni) || (info.name == "bfloat16" && !bfloat16);
  const bool int16 = lacks || info.name == "int16" || info.name == "int16_vnni";
  return int16 ? kernel_named(vnni ? "int16_vnni" : "int16") : info;
}

std::vector<std::string> refusals(const KernelInfo& info, const ConvShape& s, int rank) {
  const Limits& limits = info.limits;
  std::vector<std::string> found;
  const auto need = [&](const char* what, Index wanted, Extent actual) {
    if (is(actual, wanted)) return;
    found.push_back(needs(what + to_string(wanted), as_option(actual, rank)));
  };
  const auto [fewest, most] = std::minmax(s.filter.h, s.filter.w);
  if (limits.most_taps && (fewest < limits.fewest_taps || most > limits.most_taps))
    found.push_back(needs_taps(limits.fewest_taps, limits.most_taps, s.filter, rank));
  if (ends_with(info.name, "_row")) need("a filter of the height ", 1, {s.filter.h, s.filter.h});
  if (!limits.pads) need("padding ", 0, s.padding);
  if (limits.stride) need("stride ", limits.stride, s.stride);
  const bool strides_and_dilates =
      std::min(s.stride.h, s.dilation.h) > 1 || std::min(s.stride.w, s.dilation.w) > 1;
  if (!limits.dilates || (info.name == "transposed" && strides_and_dilates))
    need("dilation ", 1, s.dilation);
  if (limits.groups == Groups::kOne) need("groups ", 1, {s.groups, s.groups});
  if (limits.groups == Groups::kDepthwise) {
    need("groups ", s.in_channels, {s.groups, s.groups});
    if (s.groups == s.in_channels)
      need("output channels ", s.groups, {s.out_channels, s.out_channels});
  }
  if (s.in_channels % limits.channel_unit || s.out_channels % limits.channel_unit) {
    found.push_back(needs("multiples of " + to_string(limits.channel_unit) + " channels",
                          to_string(s.in_channels) + " and " + to_string(s.out_channels)));
  }
  if (limits.most_inputs && s.in_channels > limits.most_inputs) {
    found.push_back(needs("at most " + to_string(limits.most_inputs) + " input channels",
                          to_string(s.in_channels)));
  }
  return found;
}

std::optional<Recipe> recipe_for(std::string_view name, const KernelSet& set, const ConvShape& s,
                                 bool scatters, int rank) {
  const auto& all = candidates();
  const auto found =
      std::find_if(all.begin(), all.end(), [&](auto& it) { return it.name == name; });
  const Layers other = rank ? Layers::kLinear : Layers::kConvolutions;
  if (found == all.end() || found->layers == other) return std::nullopt;

  std::string kernel = found->kernel;
  Recipe recipe = {nullptr, s, found->blocking};
  const bool tiled = kernel == "winograd2" || kernel == "winograd4" || kernel == "winograd6";
  const bool depthwise = kernel == "depthwise";
  recipe.exchanged = scatters && !depthwise;
  // At stride 1, a transposed convolution is a plain one with reversed filters.
  recipe.reversed = scatters && (tiled || (depthwise && is(s.stride, 1)));
  if (recipe.reversed) {
    recipe.shape.padding = {s.dilation.h * (s.filter.h - 1) - s.padding.h,
                            s.dilation.w * (s.filter.w - 1) - s.padding.w};
  } else if (scatters && rank && (depthwise || kernel == "direct")) {
    kernel = depthwise ? "depthwise_transposed" : "transposed";
  }
  if (tiled && s.filter.h == 1) kernel += "_row";

  const KernelInfo &named = kernel_named(kernel), &runnable = runnable_form(named, set);
  recipe.kernel = kernel == "int16" ? &runnable : &named;
  recipe.refusals = refusals(named, recipe.shape, rank);
  if (tiled) add_tile_refusals(name.find("parts") != name.npos, s.filter, rank, recipe.refusals);
  if (scatters && rank && !recipe.reversed && !named.scatters)
    recipe.refusals.push_back("needs a plain convolution");
  if (recipe.kernel != &runnable) {
    const std::string instructions = kernel == "bfloat16" ? "bfloat16" : "VNNI";
    recipe.refusals.push_back("needs a processor with " + instructions + " instructions");
  }
  return recipe;
}

std::vector<std::string> candidate_names(bool linear) {
  std::vector<std::string> names;
  for (const Candidate& it : candidates()) {
    if (it.layers == (linear ? Layers::kLinear : Layers::kConvolutions)) names.push_back(it.name);
  }
  return names;
}

}  // namespace torchplan
