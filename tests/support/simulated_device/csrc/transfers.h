// Asynchronous copies between pinned memory and the device. Each is in flight until the host has waited for it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <list>

#include "pinned_memory.h"
#include "streams.h"

namespace sim {

struct HostRange {
  char* begin;
  char* end;

  size_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }
  HostRange overlap(HostRange other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

struct Transfer {
  Ticket ticket;
  bool is_download;
  HostRange host;
  std::shared_ptr<PinnedBlock> block;
  // What the host range holds unless the program has written to it.
  std::vector<char> expected;
  // What a download will put there.
  std::vector<char> payload;
  bool reported = false;

  // Host code is not instrumented, so its writes are found by their effect.
  void check_untouched(HostRange part) {
    if (reported || !std::memcmp(part.begin, expected.data() + (part.begin - host.begin), part.size())) {
      return;
    }
    reported = true;
    report_hazard(is_download ? "the host wrote the target of a download in flight"
                              : "the host wrote the source of an upload in flight");
  }
};

inline auto& transfers = immortal<std::list<Transfer>>();

// A write by the device, which the copies in flight must not take for one by the host. Null writes poison.
inline void write_to_host(HostRange target, const char* source) {
  for (Transfer& transfer : transfers) {
    if (HostRange part = target.overlap(transfer.host); !part.empty()) {
      transfer.check_untouched(part);
    }
  }
  if (source) {
    std::memcpy(target.begin, source, target.size());
  } else {
    std::memset(target.begin, kPoison, target.size());
  }
  for (Transfer& transfer : transfers) {
    if (HostRange part = target.overlap(transfer.host); !part.empty()) {
      std::memcpy(transfer.expected.data() + (part.begin - transfer.host.begin), part.begin, part.size());
    }
  }
}

inline bool is_mapped(HostRange range) {
  size_t into_page = reinterpret_cast<uintptr_t>(range.begin) % getpagesize();
  return msync(range.begin - into_page, range.size() + into_page, MS_ASYNC) == 0;
}

// Ends a copy that has been taken off the list.
inline void land(Transfer& transfer) {
  if (!transfer.block && !is_mapped(transfer.host)) {
    report_hazard("registered memory was unmapped with a copy in flight");
    return;
  }
  transfer.check_untouched(transfer.host);
  if (!transfer.is_download) {
    return;
  }
  write_to_host(transfer.host, transfer.payload.data());
  // Where a later download is in flight, the host still cannot read.
  for (Transfer& later : transfers) {
    if (HostRange part = transfer.host.overlap(later.host); later.is_download && !part.empty()) {
      write_to_host(part, nullptr);
    }
  }
}

template <class Predicate>
void land_if(Predicate has_ended) {
  for (auto next = transfers.begin(); next != transfers.end();) {
    if (has_ended(*next)) {
      Transfer transfer = std::move(*next);
      next = transfers.erase(next);
      land(transfer);
    } else {
      ++next;
    }
  }
}

inline void host_waits_for(const Clock& clock) {
  DeviceLock lock;
  host_clock.join(clock);
  land_if([](const Transfer& transfer) { return host_clock.covers(transfer.ticket); });
}

inline void host_waits_for_current_stream() { host_waits_for(stream_clocks[current_stream]); }

// Two copies may share host memory only if both read it, or if one is ordered after the other.
inline void check_order_of_copies(HostRange host, bool is_download) {
  for (const Transfer& earlier : transfers) {
    bool conflicts = (is_download || earlier.is_download) && !host.overlap(earlier.host).empty();
    if (conflicts && !precedes_current_stream(earlier.ticket)) {
      report_hazard("unordered copies share host memory");
      return;
    }
  }
}

inline void start_upload(Ticket ticket, HostRange host, char* device, const PinnedRange& pinned) {
  std::memcpy(device, host.begin, host.size());
  // The stream sees the downloads that are queued before this copy, though the host does not yet.
  for (const Transfer& earlier : transfers) {
    if (HostRange part = host.overlap(earlier.host); earlier.is_download && !part.empty()) {
      const char* downloaded = earlier.payload.data() + (part.begin - earlier.host.begin);
      std::memcpy(device + (part.begin - host.begin), downloaded, part.size());
    }
  }
  transfers.push_back({ticket, false, host, pinned.block, std::vector<char>(host.begin, host.end), {}});
}

inline void start_download(Ticket ticket, HostRange host, const char* device, const PinnedRange& pinned) {
  // A read that comes too early gets NaN. The old contents could be right by chance.
  write_to_host(host, nullptr);
  std::vector<char> poison(host.begin, host.end);
  std::vector<char> payload(device, device + host.size());
  transfers.push_back({ticket, true, host, pinned.block, std::move(poison), std::move(payload)});
}

// The values of cudaError_t.
enum Status { kSuccess = 0, kInvalidValue = 1, kAlreadyRegistered = 712, kNotRegistered = 713 };

inline Status register_host_memory(char* address, size_t size) {
  DeviceLock lock;
  if (!size || !is_mapped({address, address + size})) {
    return kInvalidValue;
  }
  if (find_pinned(address, size)) {
    return kAlreadyRegistered;
  }
  pinned_ranges[address] = {address + size, nullptr};
  pinned_bytes.add(size);
  return kSuccess;
}

inline Status unregister_host_memory(char* address) {
  DeviceLock lock;
  auto found = pinned_ranges.find(address);
  if (found == pinned_ranges.end() || found->second.block) {
    return kNotRegistered;
  }
  HostRange range{address, found->second.end};
  auto is_inside = [&](const Transfer& transfer) { return !range.overlap(transfer.host).empty(); };
  if (std::ranges::any_of(transfers, is_inside)) {
    report_hazard("host memory was unregistered with a copy in flight");
    transfers.remove_if(is_inside);
  }
  pinned_bytes.current -= range.size();
  pinned_ranges.erase(found);
  return kSuccess;
}

}  // namespace sim
