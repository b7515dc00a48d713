// Plans as text, for `causal_conv1d.routes`: what a call launched, and how to force another route.
#include <map>
#include <sstream>
#include <stdexcept>

#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

using Settings = std::map<std::string, std::string>;

constexpr const char* kDTypeNames[] = {"float32", "float16", "bfloat16"};
constexpr const char* kFamilyNames[] = {"hopper", "other_nvidia", "cdna", "rdna"};

struct Forcible {
  const char* name;
  int Tuning::* field;
  int least, multiple_of = 1;
};

constexpr Forcible kForcible[] = {
    {"fill_threads", &Tuning::fill_threads, 0},
    {"issue_bound_elements", &Tuning::issue_bound_elements, 0},
    {"fast_forward_channels", &Tuning::fast_forward_channels, 2, 2},
    {"large_forward_channels", &Tuning::large_forward_channels, 2, 2},
    {"backward_weights", &Tuning::backward_weights, 8, 8},
    {"backward_steps", &Tuning::backward_steps, 16, kChunkTokens},
    {"issue_bound_steps", &Tuning::issue_bound_steps, 16, kChunkTokens},
    {"narrow_backward_steps", &Tuning::narrow_backward_steps, 16, kChunkTokens},
    {"transposed_dout_steps", &Tuning::transposed_dout_steps, 16, kChunkTokens},
    {"backward_thread_steps", &Tuning::backward_thread_steps, 1},
    {"backward_block_width", &Tuning::backward_block_width, 1},
    {"max_band_rounds", &Tuning::max_band_rounds, 1},
};

// Removes a setting, so that those which are left at the end are the unknown ones.
std::optional<std::string> take(Settings& settings, const char* name) {
  const auto setting = settings.extract(name);
  return setting ? std::optional(setting.mapped()) : std::nullopt;
}

void take_number(Settings& settings, const char* name, int& number, int least,
                 int multiple_of = 1) {
  constexpr int kMost = 1 << 16;  // keeps the plan's arithmetic in range
  const auto text = take(settings, name);
  if (!text) return;
  std::istringstream digits(*text);
  if (!(digits >> number) || !digits.eof() || number < least || number > kMost ||
      number % multiple_of != 0) {
    throw std::runtime_error(std::string(name) + " must be a multiple of " +
                             std::to_string(multiple_of) + " from " + std::to_string(least) +
                             " to " + std::to_string(kMost) + ", got " + *text);
  }
}

Family family_named(const std::string& name) {
  for (size_t i = 0; i < std::size(kFamilyNames); ++i) {
    if (name == kFamilyNames[i]) return static_cast<Family>(i);
  }
  throw std::runtime_error("family must be hopper, other_nvidia, cdna or rdna, got " + name);
}

}  // namespace

std::string describe(const Plan& plan) {
  std::ostringstream text;
  plan.for_each_launch([&](const auto& launch) {
    text << launch.kName << ' ' << launch.blocks << ' '
         << kDTypeNames[static_cast<int>(launch.keys.dtype)];
    std::istringstream names(launch.kKeyNames);
    int index = 0;
    for (std::string name; names >> name;) text << ' ' << name << '=' << launch.keys[index++];
    text << '\n';
  });
  return text.str();
}

Plan make_forced_plan(const Call& call, Device device, const std::string& text) {
  Settings settings;
  std::istringstream words(text);
  for (std::string word; words >> word;)
    settings[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);

  if (settings.count("capability")) {
    take_number(settings, "capability", device.capability, 70);
    // A plan must not count on instructions that the loaded code lacks.
    device.code_capability = std::min(device.code_capability, device.capability);
    device.family = nvidia_family(device.code_capability);
  }
  if (const auto family = take(settings, "family")) device.family = family_named(*family);
  take_number(settings, "sm_count", device.sm_count, 1);
  take_number(settings, "bytes_per_sm_cycle", device.bytes_per_sm_cycle, 0);
  Card card = with_tuning(device);
  for (const Forcible& each : kForcible)
    take_number(settings, each.name, card.*each.field, each.least, each.multiple_of);
  const std::string kernel = take(settings, "kernel").value_or("");
  if (!settings.empty())
    throw std::runtime_error("a route has no setting named " + settings.begin()->first);
  return make_plan(call, card, kernel);
}

}  // namespace causal_conv1d::gpu
