// Random numbers: the CPU's algorithm with a state of its own, so that a checkpoint must save the device's too.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "streams.h"

namespace sim {

struct Generator : c10::GeneratorImpl {
  at::Generator cpu = at::detail::createCPUGenerator();

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl(c10::Device(kDeviceType, device), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->cpu = cpu.clone();
    return copy;
  }
};

inline at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>(own_device));
  return *generator;
}

inline at::Generator cpu_generator_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kDeviceType, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->cpu;
}

}  // namespace sim
