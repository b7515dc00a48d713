// Prints the blocks that a plan counts on an SM to hold, or 0 where it has no use for that number.
// Each line of input is an instance: its capability, kernel, type of `x` and Keys::bytes.
#include <iostream>

#include "gpu/occupancy.h"

using namespace causal_conv1d::gpu;

template <typename... Kernels>
int assumed(std::variant<Kernels...>, const std::string& name, Keys keys, const Card& card) {
  const auto ask = [&](auto launch) {
    launch.keys = keys;
    if constexpr (requires { resident_blocks(launch, card); })
      if (name == launch.kName) return resident_blocks(launch, card);
    return 0;
  };
  return (ask(Kernels{}) + ... + ask(ReduceFilterGradient{}));
}

int main() {
  std::string name;
  Keys keys;
  for (int capability, dtype; std::cin >> capability >> name >> dtype >> keys.bytes;) {
    keys.dtype = static_cast<causal_conv1d::DType>(dtype);
    const Device device = {nvidia_family(capability), 1, 0, capability, capability};
    std::cout << assumed(MainKernel{}, name, keys, with_tuning(device)) << '\n';
  }
}
