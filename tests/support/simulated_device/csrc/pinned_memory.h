// Pinned host memory: the blocks of torch's caching host allocator, and ranges that the program registers.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include <bit>
#include <cstring>
#include <map>
#include <memory>

#include "reports.h"

namespace sim {

// NaN in every floating-point format.
constexpr int kPoison = 0xFF;

// What CUDA would hold: torch rounds a block up to a power of two, and keeps it after it is freed.
inline Gauge pinned_bytes;
inline auto& cached_blocks_by_size = immortal<std::map<size_t, int>>();

class PinnedBlock {
 public:
  explicit PinnedBlock(size_t size) : rounded_size_(std::bit_ceil(size)) {
    data = static_cast<char*>(::operator new(size, kAlignment));
    std::memset(data, kPoison, size);
    int& cached = cached_blocks_by_size[rounded_size_];
    if (cached) {
      cached--;
    } else {
      pinned_bytes.add(rounded_size_);
    }
  }

  ~PinnedBlock() {
    cached_blocks_by_size[rounded_size_]++;
    ::operator delete(data, kAlignment);
  }

  char* data;

 private:
  static constexpr std::align_val_t kAlignment{64};
  size_t rounded_size_;
};

struct PinnedRange {
  char* end;
  // Null for a registered range. Copies in flight share it, since torch does not reuse a block before they end.
  std::shared_ptr<PinnedBlock> block;
};

inline auto& pinned_ranges = immortal<std::map<const char*, PinnedRange>>();

// The pinned range that overlaps these bytes, or null. The caller holds the lock.
inline const PinnedRange* find_pinned(const void* address, size_t size = 1) {
  auto* begin = static_cast<const char*>(address);
  auto next = pinned_ranges.lower_bound(begin + size);
  if (next == pinned_ranges.begin()) {
    return nullptr;
  }
  const PinnedRange& range = std::prev(next)->second;
  return begin < range.end ? &range : nullptr;
}

struct PinnedAllocator : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override {
    char* data = nullptr;
    if (size) {
      DeviceLock lock;
      auto block = std::make_shared<PinnedBlock>(size);
      data = block->data;
      pinned_ranges[data] = {data + size, std::move(block)};
    }
    return {data, data, release, c10::Device(at::kCPU)};
  }

  static void release(void* data) {
    DeviceLock lock;
    pinned_ranges.erase(static_cast<char*>(data));
  }

  void empty_cache() override {
    DeviceLock lock;
    for (auto [size, number] : cached_blocks_by_size) {
      pinned_bytes.current -= size * number;
    }
    cached_blocks_by_size.clear();
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, size_t size) const override { std::memcpy(target, source, size); }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

inline auto& pinned_allocator = immortal<PinnedAllocator>();

}  // namespace sim
