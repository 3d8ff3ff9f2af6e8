// Which kernel each operator gets. The aim is the CPU's results, bit for bit.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "copy.h"
#include "cpu_kernels.h"

namespace sim {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<c10::Device> device, std::optional<bool> pin,
                        std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_allocator, kDeviceKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<c10::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kDeviceKeys,
                                           c10::dtype_or_default(dtype));
}

// The CPU's kernel takes no generator, and would draw from the host's.
inline std::tuple<at::Tensor, at::Tensor> native_dropout(const at::Tensor& input, double rate, std::optional<bool>) {
  at::Tensor noise = at::empty_like(input).bernoulli_(1 - rate);
  at::Tensor mask = noise.to(at::kBool);
  return {input.mul(noise.div_(1 - rate)), mask};
}

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator.recordStream(tensor.storage().data_ptr(), stream);
}

// For CPU kernels that handle only sizes and storages, and so work on device tensors as they are.
inline void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue& self = (*stack)[stack->size() - op.schema().arguments().size()];
  c10::OptionalDeviceGuard guard(self.toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// A composite kernel outranks a fallback and rounds differently, so each operator is registered by name.
inline void register_cpu_kernels(torch::Library& library) {
  const std::set<std::string> excluded{"_efficientzerotensor", "empty", "empty_strided", "native_dropout"};
  const std::set<std::string> metadata_only{"_reshape_alias", "as_strided", "is_set_to",       "resize_",     "set_",
                                            "unfold",         "view",       "view_as_complex", "view_as_real"};
  // Their composite kernel chooses a backend by the device.
  const std::set<std::string> convolutions{"convolution", "convolution_backward"};

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& op : dispatcher.getAllOpNames()) {
    auto handle = dispatcher.findSchema(op);
    if (!handle || !op.name.starts_with("aten::")) {
      continue;
    }
    std::string name = op.name.substr(std::strlen("aten::"));
    std::string overload = op.overload_name.empty() ? name : name + "." + op.overload_name;
    bool has_cpu_kernel = handle->hasKernelForDispatchKey(c10::DispatchKey::CPU) || convolutions.contains(overload);
    if (!has_cpu_kernel || excluded.contains(name)) {
      continue;
    }
    if (metadata_only.contains(name)) {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_metadata>());
    } else {
      library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
  }
}

inline void register_operators() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("native_dropout", native_dropout);
  library.impl("record_stream", record_stream);
  register_cpu_kernels(library);
  // Without a choice of its own, a device gets the attention that materializes the scores.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
}

}  // namespace sim
