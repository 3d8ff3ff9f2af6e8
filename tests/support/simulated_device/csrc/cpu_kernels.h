// Runs any operator with the CPU's kernel, under CUDA's rules for mixing devices and for making the host wait.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "aliases.h"
#include "generator.h"
#include "transfers.h"

namespace sim {

// The host needs their result, or its size.
inline const std::set<std::string> kSynchronizingOperators{
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",          "aten::equal",
    "aten::masked_select",       "aten::nonzero",  "aten::repeat_interleave", "aten::unique_consecutive",
    "aten::unique_dim"};

// Like pointwise operators, these accept a host tensor of no dimensions.
inline const std::set<std::string> kOperatorsWithHostScalars{
    "aten::_index_put_impl_", "aten::fill_", "aten::index_fill_", "aten::masked_fill_", "aten::where"};

// Replaces each tensor in an argument or a result.
template <class Function>
void map_tensors(c10::IValue& value, Function function) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t index = 0; index < list.size(); index++) {
      c10::IValue element = list.get(index);
      map_tensors(element, function);
      list.set(index, element);
    }
    value = list;
  }
}

class CpuKernelCall {
 public:
  explicit CpuKernelCall(const c10::OperatorHandle& op)
      : op_(op), name_(op.schema().name()), synchronizes_(kSynchronizingOperators.contains(name_)) {}

  void run(torch::jit::Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    size_t first = stack.size() - arguments.size();
    for (size_t index = 0; index < arguments.size(); index++) {
      move_to_host(arguments[index], stack[first + index]);
    }
    {
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    for (const Operand& operand : operands_) {
      if (operand.is_written) {
        follow_resize(operand);
      }
    }
    for (size_t index = first; index < stack.size(); index++) {
      map_tensors(stack[index], [&](const at::Tensor& result) { return result_on_device(result); });
    }
    log_accesses();
    if (synchronizes_) {
      count("sync " + name_.substr(std::strlen("aten::")));
      host_waits_for_current_stream();
    }
  }

 private:
  struct Operand {
    at::Tensor on_device;
    at::Tensor on_host;
    bool is_written;
  };

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().type() == kDeviceType) {
      device_ = value.toDevice();
      value = c10::Device(at::kCPU);
    } else if (value.isGenerator()) {
      value = cpu_generator_of(value.toGenerator());
    } else if (value.isNone() && argument.name() == "generator") {
      value = cpu_generator_of(default_generator());
    }
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && value.isList();
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cpu()) {
        admit_host_tensor(tensor, argument, is_written, is_index);
        return tensor;
      }
      // The size of what a mask selects is known only on the device.
      synchronizes_ |= is_index && tensor.scalar_type() == at::kBool;
      return add_operand(tensor, is_written);
    });
  }

  void admit_host_tensor(const at::Tensor& tensor, const c10::Argument& argument, bool is_written, bool is_index) {
    if (is_index) {
      count("h2d blocking pageable", tensor.nbytes());
      host_waits_for_current_stream();
      return;
    }
    bool takes_scalar = op_.hasTag(at::Tag::pointwise) || kOperatorsWithHostScalars.contains(name_) ||
                        tensor.unsafeGetTensorImpl()->is_wrapped_number();
    TORCH_CHECK(takes_scalar && tensor.dim() == 0 && !is_written,
                "Expected all tensors to be on the same device, but found at least two devices, sim and cpu! (", name_,
                ", argument ", argument.name(), ")");
  }

  // Kernels check for overlap by comparing tensors and storages, so what is shared on the device is on the host too.
  at::Tensor add_operand(const at::Tensor& tensor, bool is_written) {
    TORCH_CHECK(!device_.has_index() || device_ == tensor.device(),
                "Expected all tensors to be on the same device, but found ", device_, " and ", tensor.device(), " (",
                name_, ")");
    device_ = tensor.device();
    c10::Storage shared;
    for (Operand& operand : operands_) {
      if (operand.on_device.is_same(tensor)) {
        operand.is_written |= is_written;
        return operand.on_host;
      }
      if (operand.on_device.storage().is_alias_of(tensor.storage())) {
        shared = operand.on_host.storage();
      }
    }
    operands_.push_back({tensor, shared ? tensor_on(shared, tensor) : host_alias(tensor), is_written});
    return operands_.back().on_host;
  }

  // A kernel may resize its `out` argument.
  void follow_resize(const Operand& operand) {
    const at::Tensor& host = operand.on_host;
    const at::Tensor& device = operand.on_device;
    if (host.storage().data() != device.storage().data()) {
      device.storage().set_data_ptr_noswap(adopt(host.storage(), device_index()));
      device.storage().set_nbytes(host.storage().nbytes());
    }
    if (host.sizes() != device.sizes() || host.strides() != device.strides()) {
      device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  at::Tensor result_on_device(const at::Tensor& result) {
    for (const Operand& operand : operands_) {
      if (operand.on_host.is_same(result)) {
        return operand.on_device;
      }
    }
    for (const Operand& operand : operands_) {
      if (operand.on_host.storage().is_alias_of(result.storage())) {
        return tensor_on(operand.on_device.storage(), result);
      }
    }
    operands_.push_back({tensor_on(as_device_storage(result.storage(), device_index()), result), result, true});
    return operands_.back().on_device;
  }

  void log_accesses() {
    DeviceLock lock;
    Ticket ticket = enqueue();
    for (const Operand& operand : operands_) {
      log_access(operand.on_device, operand.is_written, name_.c_str(), ticket);
    }
  }

  c10::DeviceIndex device_index() const { return device_.has_index() ? device_.index() : current_device; }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  bool synchronizes_;
  c10::Device device_{kDeviceType};
  std::vector<Operand> operands_;
};

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) { CpuKernelCall(op).run(*stack); }

}  // namespace sim
