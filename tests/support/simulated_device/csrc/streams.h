// Streams as vector clocks. Kernels run at once, and the clocks tell which of them a real device would have ordered.
#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <array>

namespace sim {

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;

// As on CUDA, new streams come in turn from a pool of 32.
constexpr int kDefaultStream = 0;
constexpr int kPoolStreams = 32;
constexpr int kCollectiveStream = kPoolStreams + 1;
constexpr int kStreams = kPoolStreams + 2;

// A piece of work: the stream that it was queued on, and its place in that queue.
struct Ticket {
  int stream;
  int64_t position;
};

// For each stream, how much of its work is certain to have ended.
struct Clock {
  std::array<int64_t, kStreams> positions{};

  bool covers(Ticket work) const { return work.position <= positions[work.stream]; }

  bool covers(const Clock& other) const {
    return std::ranges::equal(positions, other.positions, std::greater_equal<>());
  }

  void join(const Clock& other) {
    for (int stream = 0; stream < kStreams; stream++) {
      positions[stream] = std::max(positions[stream], other.positions[stream]);
    }
  }
};

inline Clock stream_clocks[kStreams];
// The device is as slow as it may be: work ends only when the host waits for it.
inline Clock host_clock;

inline int device_count = 0;
inline int own_device = 0;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local int current_stream = kDefaultStream;

inline Ticket last_work_on(int stream) { return {stream, stream_clocks[stream].positions[stream]}; }

// Queues a piece of work on the current stream. The caller holds the lock.
inline Ticket enqueue() {
  Clock& clock = stream_clocks[current_stream];
  clock.join(host_clock);
  clock.positions[current_stream]++;
  return last_work_on(current_stream);
}

inline bool precedes_current_stream(Ticket work) { return stream_clocks[current_stream].covers(work); }

inline const char* stream_name(int stream) {
  if (stream == kDefaultStream) {
    return "the default stream";
  }
  return stream == kCollectiveStream ? "the collectives' stream" : "a side stream";
}

}  // namespace sim
