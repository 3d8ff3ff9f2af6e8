// Device memory is host memory with a log of who has used it, from which races and early frees are found.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <bitset>

#include "pinned_memory.h"
#include "streams.h"

namespace sim {

// The granularity of CUDA's caching allocator.
constexpr int64_t kBlockAlignment = 512;

inline int64_t capacity = 0;
inline Gauge device_bytes;

struct Access {
  int64_t begin;
  int64_t end;
  bool is_write;
  const char* operation;
  Ticket ticket;

  std::string describe() const {
    return c10::str(is_write ? "a write" : "a read", " by ", operation, " on ", stream_name(ticket.stream));
  }
};

struct DeviceBlock {
  c10::DataPtr host_memory;
  int64_t size;
  int allocation_stream;
  std::bitset<kStreams> recorded_streams;
  // Those that may still be running, less the ones that a later access stands for.
  std::vector<Access> accesses;

  void add(const Access& access) {
    bool reported = false;
    std::erase_if(accesses, [&](const Access& earlier) {
      if (host_clock.covers(earlier.ticket)) {
        return true;
      }
      if (earlier.end <= access.begin || access.end <= earlier.begin) {
        return false;
      }
      if (precedes_current_stream(earlier.ticket)) {
        bool is_inside = access.begin <= earlier.begin && earlier.end <= access.end;
        return is_inside && (access.is_write || !earlier.is_write);
      }
      if ((access.is_write || earlier.is_write) && !reported) {
        reported = true;
        report_hazard(c10::str("stream race: ", access.describe(), " is not ordered after ", earlier.describe()));
      }
      return false;
    });
    accesses.push_back(access);
  }

  // CUDA's allocator hands a freed block to the next work on its own stream, and waits only for recorded streams.
  void check_safe_to_reuse() const {
    Clock ended = host_clock;
    for (int stream = 0; stream < kStreams; stream++) {
      if (stream == allocation_stream || recorded_streams[stream]) {
        ended.join(stream_clocks[stream]);
      }
    }
    for (const Access& access : accesses) {
      if (!ended.covers(access.ticket)) {
        report_hazard(
            c10::str("early free: a block of ", stream_name(allocation_stream), " still has ", access.describe()));
        return;
      }
    }
  }
};

inline void free_block(void* context) {
  // Deleted after the lock is released.
  std::unique_ptr<DeviceBlock> block(static_cast<DeviceBlock*>(context));
  DeviceLock lock;
  block->check_safe_to_reuse();
  device_bytes.current -= block->size;
}

inline DeviceBlock* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<DeviceBlock>(free_block); }

inline int64_t reserve(int64_t bytes, c10::DeviceIndex device) {
  int64_t size = (bytes + kBlockAlignment - 1) / kBlockAlignment * kBlockAlignment;
  TORCH_CHECK_WITH(OutOfMemoryError, device_bytes.current + size <= capacity,
                   "The simulated device is out of memory. Tried to allocate ", size, " bytes, with ",
                   device_bytes.current, " of ", capacity, " in use.");
  if (size && device != own_device) {
    report_hazard("an allocation on another rank's device");
  }
  device_bytes.add(size);
  return size;
}

// Makes a block on the current stream out of the memory that `get_memory` returns, if the device has room for it.
template <class GetMemory>
c10::DataPtr new_block(int64_t bytes, c10::DeviceIndex device, GetMemory get_memory) {
  DeviceLock lock;
  int64_t size = reserve(bytes, device);
  auto* block = new DeviceBlock{get_memory(), size, current_stream, {}, {}};
  // On CUDA it may be a block that was just freed, and that this stream's queued work still uses.
  block->accesses.push_back({0, size, true, "the block's last owner", last_work_on(current_stream)});
  return {block->host_memory.get(), block, free_block, c10::Device(kDeviceType, device)};
}

// Logs an access to all bytes from a tensor's first element to its last. The caller holds the lock.
inline void log_access(const at::Tensor& tensor, bool is_write, const char* operation, Ticket ticket) {
  DeviceBlock* block = block_of(tensor.storage().data_ptr());
  if (!block || !tensor.numel()) {
    return;
  }
  int64_t first = tensor.storage_offset();
  int64_t last = first;
  for (int dim = 0; dim < tensor.dim(); dim++) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  block->add({first * tensor.element_size(), (last + 1) * tensor.element_size(), is_write, operation, ticket});
}

struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    return new_block(size, current_device, [size] {
      c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(size);
      std::fill_n(static_cast<unsigned char*>(memory.get()), size, kPoison);
      return memory;
    });
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    DeviceLock lock;
    if (DeviceBlock* block = block_of(pointer)) {
      block->recorded_streams.set(stream.id());
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    DeviceLock lock;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = device_bytes.current;
    stats.allocated_bytes[0].peak = device_bytes.peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    DeviceLock lock;
    return {capacity - device_bytes.current, capacity};
  }

  void resetPeakStats(c10::DeviceIndex) override {
    DeviceLock lock;
    device_bytes.reset_peak();
  }

  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

inline auto& device_allocator = immortal<DeviceAllocator>();

}  // namespace sim
