// A simulated accelerator: torch's PrivateUse1 backend over host memory. This file is what Python calls.
#include "operators.h"
#include "runtime.h"

C10_REGISTER_GUARD_IMPL(PrivateUse1, sim::Runtime);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&sim::run_on_cpu>());
}

// A copy resolves a lazy conjugate or negation itself. torch's fallback would do so by another copy, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, library) { library.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY(simulated_device, library) {
  // For kernels that are written in Python. The access is logged as work on the current stream.
  library.def("host_alias", [](const at::Tensor& tensor, bool is_write, bool is_collective) {
    {
      sim::DeviceLock lock;
      sim::log_access(tensor, is_write, is_collective ? "a collective" : "a kernel", sim::enqueue());
    }
    return sim::host_alias(tensor);
  });
  library.def("get_rng_state", [] { return sim::default_generator().get_state(); });
  library.def("set_rng_state", [](const at::Tensor& state) { sim::default_generator().set_state(state); });
}

extern "C" {

void sim_start(sim::Listener listener, int device_count, int own_device, int64_t capacity) {
  sim::listener = listener;
  sim::device_count = device_count;
  sim::own_device = own_device;
  sim::capacity = capacity;
  c10::SetAllocator(sim::kDeviceType, &sim::device_allocator);
  at::setHostAllocator(sim::kDeviceType, &sim::pinned_allocator);
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  sim::register_operators();
}

void sim_stop_reports() { sim::listener = nullptr; }

// Waits for the device without counting a sync.
void sim_drain() { sim::Runtime::host_waits_for_all_streams(); }

void sim_read_memory(int64_t* values) {
  sim::DeviceLock lock;
  values[0] = sim::device_bytes.current;
  values[1] = sim::device_bytes.peak;
  values[2] = sim::pinned_bytes.current;
  values[3] = sim::pinned_bytes.peak;
}

void sim_reset_peaks() {
  sim::DeviceLock lock;
  sim::device_bytes.reset_peak();
  sim::pinned_bytes.reset_peak();
}

int sim_device_count() { return sim::device_count; }
int sim_collective_stream() { return sim::kCollectiveStream; }
int sim_host_register(char* address, size_t size) { return sim::register_host_memory(address, size); }
int sim_host_unregister(char* address) { return sim::unregister_host_memory(address); }
void sim_manual_seed(uint64_t seed) { sim::default_generator().set_current_seed(seed); }
uint64_t sim_initial_seed() { return sim::default_generator().current_seed(); }

}  // extern "C"
