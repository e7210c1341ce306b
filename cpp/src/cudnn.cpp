#include "cudnn.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>

#include "cudnn_library.h"
#include "json.h"
#include "native.h"

namespace torchplan::cudnn {
namespace {

// The numbers of cudnn_graph.h, which are fixed within cuDNN 9.
enum class Kind {
  kConvolution = 1,
  kEngine = 2,
  kConfig = 3,
  kPlan = 5,
  kKnob = 7,
  kForward = 10,
  kGradInput = 12,
  kGraph = 15,
  kPack = 16,
  kTensor = 17,
  kDevice = 38
};
enum class Type {
  kHandle = 0,
  kDataType = 1,
  kInteger = 3,
  kFloat = 4,
  kDouble = 5,
  kPointer = 6,
  kMode = 7,
  kKnob = 9,
  kNote = 11,
  kDescriptor = 15,
  kChar = 24
};
enum Attribute {
  kComputeType = 100,
  kMode,
  kDilation,
  kStride,
  kPadAfter,
  kPadBefore,
  kRank,
  kConfigEngine = 300,
  kConfigKnobs = 302,
  kPlanHandle = 400,
  kPlanConfig,
  kPlanWorkspace,
  kPlanDevice = 407,
  kKnobType = 600,
  kKnobValue,
  kForwardAlpha = 700,
  kGradInputAlpha = 706,  // each then beta, convolution, weight, x and y
  kGraphHandle = 800,
  kGraphOperations,
  kAlignment = 900,
  kTensorType,
  kSizes,
  kStrides,
  kUid = 906,
  kPackUids = 1000,
  kPackPointers,
  kPackWorkspace = 1003,
  kEngineGraph = 1300,
  kEngineIndex,
  kEngineNotes = 1303,
  kEngineDevice = 1307,
  kDeviceHandle = 2701,
  kDeviceJson
};
enum Note { kTensorCore = 0, kDownConverts = 1, kNondeterministic = 4 };

constexpr int kCrossCorrelation = 1;
constexpr std::int64_t kAligned = 32;
constexpr std::int64_t kUids[] = {'x', 'w', 'y'};

at::Tensor aligned(const at::Tensor& tensor, bool channels_last) {
  const at::Tensor laid_out = relayout(tensor, channels_last);
  const bool fits = reinterpret_cast<std::uintptr_t>(laid_out.const_data_ptr()) % kAligned == 0;
  return fits ? laid_out : laid_out.clone();
}

}  // namespace

// It keeps alive those that it is given.
class Descriptor {
 public:
  using Shared = std::shared_ptr<Descriptor>;

  explicit Descriptor(Kind kind) { call("cudnnBackendCreateDescriptor", kind, &raw_); }
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { call("cudnnBackendDestroyDescriptor", raw_); }

  void* raw() const { return raw_; }

  void set(int attribute, Type type, std::int64_t count, const void* values) {
    call("cudnnBackendSetAttribute", raw_, attribute, type, count, values);
  }
  template <class T>
  void set(int attribute, Type type, const T& value) {
    set(attribute, type, 1, &value);
  }
  void set(int attribute, const Sizes& sizes) {
    set(attribute, Type::kInteger, std::ssize(sizes), sizes.data());
  }
  // Finalises the parts.
  void adopt(int attribute, const std::vector<Shared>& parts) {
    std::vector<void*> raws;
    for (const Shared& part : parts) raws.push_back(part->finalized()), parts_.push_back(part);
    if (!raws.empty()) set(attribute, Type::kDescriptor, std::ssize(raws), raws.data());
  }

  void* finalized() {
    if (!std::exchange(final_, true)) call("cudnnBackendFinalize", raw_);
    return raw_;
  }

  template <class T>
  std::vector<T> get(int attribute, Type type, std::int64_t most) {
    std::vector<T> values(most);
    std::int64_t count = 0;
    call("cudnnBackendGetAttribute", finalized(), attribute, type, most, &count, values.data());
    values.resize(std::min(count, most));
    return values;
  }

 private:
  void* raw_ = nullptr;
  bool final_ = false;
  std::vector<Shared> parts_;
};

namespace {

Descriptor::Shared make(Kind kind) { return std::make_shared<Descriptor>(kind); }

// A transposed convolution is the input gradient of a plain one.
Descriptor::Shared operation_for(const Problem& problem, bool channels_last) {
  const auto tensor = [&](const Sizes& sizes, std::int64_t uid) {
    const auto result = make(Kind::kTensor);
    result->set(kAlignment, {kAligned}), result->set(kUid, {uid});
    result->set(kTensorType, Type::kDataType, data_type(problem.dtype));
    result->set(kSizes, sizes), result->set(kStrides, strides_of(sizes, channels_last));
    return result;
  };
  const ConvOptions& steps = problem.steps;
  const bool wide = problem.dtype == at::kDouble, transposed = steps.transposed;
  const auto conv = make(Kind::kConvolution);
  conv->set(kComputeType, Type::kDataType, data_type(wide ? at::kDouble : at::kFloat));
  conv->set(kMode, Type::kMode, kCrossCorrelation), conv->set(kRank, {problem.rank()});
  conv->set(kDilation, steps.dilation), conv->set(kStride, steps.stride);
  conv->set(kPadBefore, steps.padding), conv->set(kPadAfter, steps.padding);

  const auto operation = make(transposed ? Kind::kGradInput : Kind::kForward);
  const auto input = tensor(problem.input, kUids[0]), output = tensor(problem.output, kUids[2]);
  const int alpha = transposed ? kGradInputAlpha : kForwardAlpha;
  if (wide) {
    operation->set(alpha, Type::kDouble, 1.0), operation->set(alpha + 1, Type::kDouble, 0.0);
  } else {
    operation->set(alpha, Type::kFloat, 1.0f), operation->set(alpha + 1, Type::kFloat, 0.0f);
  }
  operation->adopt(alpha + 2, {conv});
  operation->adopt(alpha + 3, {tensor(problem.weight, kUids[1])});
  operation->adopt(alpha + 4, {transposed ? output : input});
  operation->adopt(alpha + 5, {transposed ? input : output});
  return operation;
}

// An engine that PyTorch blocks as broken, as in torchplan/native/cudnn/errata.py. The last version
// is not included. A capability or a rank of 0 stands for any.
struct Erratum {
  std::string operation;
  std::int64_t engine, start, end, capability = 0, rank = 0;
};

std::vector<Erratum> errata() {
  std::vector<Erratum> all = {{"ConvFwd", 5, 92301, 92400, 860},
                              {"ConvFwd", 58, 92300, -1, 1200},
                              {"ConvBwdData", 63, 92300, -1, 1200},
                              {"ConvFwd", 23, 90800, 91500, 0, 3},
                              {"ConvBwdData", 23, 8000, -1, 0, 3}};
  const char* path = std::getenv("CUDNN_ERRATA_JSON_FILE");
  if (std::ifstream file(path ? path : ""); file) {
    const Json users = Json::parse(std::string(std::istreambuf_iterator<char>(file), {}));
    for (const Json& it : users["rules"].items()) {
      all.push_back({it["operation"].text(), it["engine"].integer(),
                     it["cudnn_version_start"].integer(), it["cudnn_version_end"].integer(-1)});
    }
  }
  return all;
}

std::string profile_of(void* handle) {
  Descriptor device(Kind::kDevice);
  device.set(kDeviceHandle, Type::kHandle, handle);
  std::vector<char> text = device.get<char>(kDeviceJson, Type::kChar, 1 << 16);
  text.push_back(0);
  return text.data();
}

void refuse_if_broken(const Problem& problem, std::int64_t engine, const std::string& profile) {
  const std::int64_t version = find<std::size_t()>("cudnnGetVersion")();
  const std::string operation = problem.steps.transposed ? "ConvBwdData" : "ConvFwd";
  for (const Erratum& it : errata()) {
    if (it.operation != operation || it.engine != engine) continue;
    if (version < it.start || (it.end >= 0 && version >= it.end)) continue;
    if (it.rank && it.rank != problem.rank()) continue;
    if (it.capability) {
      const Json device =
          Json::parse(profile.empty() ? profile_of(handle_for(problem.device)) : profile);
      if (device["deviceVer"].integer() != it.capability) continue;
    }
    throw Error("PyTorch blocks this engine as broken");
  }
}

}  // namespace

std::optional<Engine> Engine::parse(const std::string& name) {
  std::string_view rest = name;
  const auto word = [&](std::string_view text) {
    return rest.starts_with(text) && (rest.remove_prefix(text.size()), true);
  };
  const auto number = [&](auto& value) {
    const auto [end, failure] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
    rest.remove_prefix(end - rest.data());
    return failure == std::errc();
  };
  Engine engine{};
  if (!word("cudnn.e") || !number(engine.index) || engine.index < 0) return std::nullopt;
  for (int last = -1; word(".k"); last = engine.knobs.back().first) {
    auto& [type, value] = engine.knobs.emplace_back();
    if (!number(type) || type <= last || !word("=") || !number(value)) return std::nullopt;
  }
  engine.channels_last = word(".cl");
  return rest.empty() ? std::optional(engine) : std::nullopt;
}

Plan::Plan(const Problem& problem, const Engine& wanted, const std::string& profile)
    : output_(problem.output), channels_last_(wanted.channels_last), plan_(make(Kind::kPlan)) {
  const auto graph = make(Kind::kGraph), engine = make(Kind::kEngine), config = make(Kind::kConfig);
  c10::OptionalDeviceGuard guard;
  if (profile.empty()) {
    guard.reset_device(problem.device);
    void* const handle = handle_for(problem.device);
    graph->set(kGraphHandle, Type::kHandle, handle), plan_->set(kPlanHandle, Type::kHandle, handle);
  } else {
    const auto device = make(Kind::kDevice);
    device->set(kDeviceJson, Type::kChar, std::ssize(profile), profile.c_str());
    engine->adopt(kEngineDevice, {device}), plan_->adopt(kPlanDevice, {device});
  }
  refuse_if_broken(problem, wanted.index, profile);
  graph->adopt(kGraphOperations, {operation_for(problem, channels_last_)});
  engine->adopt(kEngineGraph, {graph}), engine->set(kEngineIndex, {wanted.index});

  const std::vector<int> notes = engine->get<int>(kEngineNotes, Type::kNote, 32);
  const auto noted = [&](Note note) { return std::ranges::count(notes, note) > 0; };
  if (noted(kDownConverts) ||
      (noted(kTensorCore) && problem.dtype == at::kFloat && !allows_tf32())) {
    throw Error("it would lower the precision");
  }
  deterministic_ = !noted(kNondeterministic);

  std::vector<Descriptor::Shared> knobs;
  for (const auto& [type, value] : wanted.knobs) {
    knobs.push_back(make(Kind::kKnob));
    knobs.back()->set(kKnobType, Type::kKnob, type), knobs.back()->set(kKnobValue, {value});
  }
  config->adopt(kConfigEngine, {engine}), config->adopt(kConfigKnobs, knobs);
  plan_->adopt(kPlanConfig, {config});
  workspace_ = plan_->get<std::int64_t>(kPlanWorkspace, Type::kInteger, 1).at(0);
}

at::Tensor Plan::run(const at::Tensor& input, const at::Tensor& weight) const {
  const c10::DeviceGuard guard(input.device());
  const at::Tensor x = aligned(input, channels_last_), w = aligned(weight, channels_last_);
  const at::Tensor y = at::empty_strided(output_, strides_of(output_, channels_last_), x.options());
  const at::Tensor workspace = at::empty({workspace_}, x.options().dtype(at::kByte));
  const void* const pointers[] = {x.const_data_ptr(), w.const_data_ptr(), y.data_ptr()};
  Descriptor pack(Kind::kPack);
  pack.set(kPackUids, Type::kInteger, 3, kUids),
      pack.set(kPackPointers, Type::kPointer, 3, pointers);
  pack.set(kPackWorkspace, Type::kPointer, workspace.data_ptr());
  const std::lock_guard lock(launching_);
  call("cudnnBackendExecute", handle_for(x.device()), plan_->raw(), pack.finalized());
  return y;
}

bool allows_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV); }

at::Tensor with_bias(at::Tensor result, const at::Tensor& bias) {
  Sizes sizes(result.dim() - 1, 1);
  sizes[0] = -1;
  return bias.defined() ? result.add_(bias.reshape(sizes)) : result;
}

}  // namespace torchplan::cudnn
