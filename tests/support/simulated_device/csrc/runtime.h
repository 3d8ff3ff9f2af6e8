// What torch asks of a backend besides kernels: devices, streams, events, generators and pinned memory.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device_memory.h"
#include "generator.h"
#include "transfers.h"

namespace sim {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point recorded_at;
};

// An event is null until it is first recorded.
struct Runtime : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kDeviceType, current_device}; }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream stream_on(c10::Device device, int id) const {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }

  c10::Stream getStream(c10::Device device) const override { return stream_on(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, kDefaultStream); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> taken = 0;
    return stream_on(device, 1 + taken++ % kPoolStreams);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    DeviceLock lock;
    if (!*event) {
      *event = new Event;
    }
    *static_cast<Event*>(*event) = {stream_clocks[stream.id()], std::chrono::steady_clock::now()};
  }

  void block(void* event, const c10::Stream& stream) const override {
    DeviceLock lock;
    if (event) {
      stream_clocks[stream.id()].join(static_cast<Event*>(event)->clock);
    }
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }

  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    auto elapsed = static_cast<Event*>(end)->recorded_at - static_cast<Event*>(start)->recorded_at;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  bool queryEvent(void* event) const override {
    DeviceLock lock;
    return !event || host_clock.covers(static_cast<Event*>(event)->clock);
  }

  bool queryStream(const c10::Stream& stream) const override {
    DeviceLock lock;
    return host_clock.covers(stream_clocks[stream.id()]);
  }

  void synchronizeEvent(void* event) const override {
    if (event) {
      count("sync event");
      host_waits_for(static_cast<Event*>(event)->clock);
    }
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    count("sync stream");
    host_waits_for(stream_clocks[stream.id()]);
  }

  void synchronizeDevice(c10::DeviceIndex) const override {
    count("sync device");
    host_waits_for_all_streams();
  }

  static void host_waits_for_all_streams() {
    DeviceLock lock;
    Clock all;
    for (const Clock& clock : stream_clocks) {
      all.join(clock);
    }
    host_waits_for(all);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    device_allocator.recordStream(pointer, stream);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return at::make_generator<Generator>(device); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }

  bool isPinnedPtr(const void* address) const override {
    DeviceLock lock;
    return find_pinned(address) != nullptr;
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DataPtr resized = device_allocator.allocate(size);
    if (size && storage.data()) {
      std::memcpy(resized.get(), storage.data(), std::min(size, storage.nbytes()));
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(size);
  }
};

}  // namespace sim
