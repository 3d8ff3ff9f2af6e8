// Tensor.copy_, with the paths and the syncs of ATen/native/cuda/Copy.cu.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "aliases.h"
#include "transfers.h"

namespace sim {

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking);

inline void copy_on_device(const at::Tensor& source, const at::Tensor& target) {
  bool same_layout = source.sizes() == target.sizes() && source.strides() == target.strides();
  if (same_layout && source.data_ptr() == target.data_ptr() && source.dtype() == target.dtype()) {
    return;
  }
  host_alias(target).copy_(host_alias(source));
  DeviceLock lock;
  Ticket ticket = enqueue();
  log_access(source, false, "a copy", ticket);
  log_access(target, true, "a copy", ticket);
}

inline bool is_plain_memcpy(const at::Tensor& source, const at::Tensor& target) {
  if (source.dtype() != target.dtype() || source.sizes() != target.sizes()) {
    return false;
  }
  if (source.is_contiguous() && target.is_contiguous()) {
    return true;
  }
  return source.strides() == target.strides() && source.is_non_overlapping_and_dense();
}

// CUDA converts the type on the device if the copy is non-blocking, and otherwise on the host.
inline void copy_through_temporaries(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  bool converts_first = source.is_cpu() != non_blocking;
  at::ScalarType type_on_bus = converts_first ? target.scalar_type() : source.scalar_type();
  at::Tensor sent = source.to(type_on_bus).expand_as(target).contiguous();
  if (target.is_contiguous() && target.scalar_type() == type_on_bus) {
    copy_from(sent, target, non_blocking);
    return;
  }
  at::Tensor received = at::empty(target.sizes(), target.options().dtype(type_on_bus));
  copy_from(sent, received, non_blocking);
  target.copy_(received, non_blocking);
}

inline void copy_over_bus(const at::Tensor& on_host, const at::Tensor& on_device, bool is_download, bool non_blocking) {
  char* device = static_cast<char*>(on_device.data_ptr());
  char* address = static_cast<char*>(on_host.data_ptr());
  HostRange host{address, address + on_host.nbytes()};

  DeviceLock lock;
  const PinnedRange* pinned = find_pinned(address);
  TORCH_CHECK(!pinned || host.end <= pinned->end, "invalid argument: a copy runs past the end of a pinned range");
  count(c10::str(is_download ? "d2h" : "h2d", non_blocking ? " async" : " blocking", pinned ? " pinned" : " pageable"),
        host.size());
  Ticket ticket = enqueue();
  log_access(on_device, !is_download, is_download ? "a download" : "an upload", ticket);
  check_order_of_copies(host, is_download);

  if (pinned && non_blocking) {
    if (is_download) {
      start_download(ticket, host, device, *pinned);
    } else {
      start_upload(ticket, host, device, *pinned);
    }
    return;
  }
  // The driver stages an upload from pageable memory and returns. A download to it always makes the host wait.
  if (is_download || !non_blocking) {
    host_waits_for_current_stream();
  }
  if (is_download) {
    write_to_host(host, device);
  } else {
    std::memcpy(device, host.begin, host.size());
  }
}

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& target, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (!target.numel()) {
    return target;
  }
  if (!source.is_cpu() && !target.is_cpu()) {
    copy_on_device(source, target);
  } else if (!is_plain_memcpy(source, target)) {
    copy_through_temporaries(source, target, non_blocking);
  } else if (target.is_cpu()) {
    copy_over_bus(target, source, /*is_download=*/true, non_blocking);
  } else {
    copy_over_bus(source, target, /*is_download=*/false, non_blocking);
  }
  return target;
}

}  // namespace sim
