// The same bytes as a host tensor and as a device tensor, which is how the CPU's kernels run on the device.
#pragma once

#include "device_memory.h"

namespace sim {

// A tensor on `storage`, with the type and the layout of `like`.
inline at::Tensor tensor_on(c10::Storage storage, const at::Tensor& like) {
  auto key = storage.device_type() == kDeviceType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// A host pointer to a storage's bytes, which keeps the storage alive.
inline c10::DataPtr borrow(const c10::Storage& storage) {
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  return {const_cast<void*>(storage.data()), new c10::Storage(storage), release, c10::Device(at::kCPU)};
}

inline c10::Storage as_host_storage(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), c10::GetDefaultCPUAllocator(), true};
}

inline at::Tensor host_alias(const at::Tensor& tensor) { return tensor_on(as_host_storage(tensor.storage()), tensor); }

// Memory that a CPU kernel has allocated becomes a block of the device.
inline c10::DataPtr adopt(const c10::Storage& storage, c10::DeviceIndex device) {
  return new_block(storage.nbytes(), device, [&] { return borrow(storage); });
}

inline c10::Storage as_device_storage(const c10::Storage& storage, c10::DeviceIndex device) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), adopt(storage, device), &device_allocator, true};
}

}  // namespace sim
