// The lock on the device's state, and the reports that go to Python when it is released.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// Declared here so that the build needs no Python headers. All are in the stable ABI.
extern "C" {
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

namespace sim {

// Tensors are still freed after static destructors have run, so state that needs one is allocated and never deleted.
template <class T>
T& immortal() {
  return *new T;
}

struct Report {
  std::string text;
  int64_t bytes;
  bool is_hazard;
};

using Listener = void (*)(const char* text, int64_t bytes, bool is_hazard);

inline Listener listener = nullptr;
inline thread_local std::vector<Report>* unsent_reports = nullptr;

// Guards all of the device's state, and may be nested. The outermost lock of a thread sends the reports, after it has
// let go: the listener needs the GIL, and the thread that holds the GIL may be waiting for this lock.
class DeviceLock {
 public:
  DeviceLock() {
    mutex_.lock();
    if (!unsent_reports) {
      unsent_reports = &reports_;
    }
  }

  ~DeviceLock() {
    if (unsent_reports == &reports_) {
      unsent_reports = nullptr;
    }
    mutex_.unlock();
    if (listener && !reports_.empty()) {
      send();
    }
  }

 private:
  void send() {
    int gil = PyGILState_Ensure();
    // A tensor may be freed while a Python exception is on its way up.
    void *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    for (const Report& report : reports_) {
      listener(report.text.c_str(), report.bytes, report.is_hazard);
    }
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
  }

  static inline auto& mutex_ = immortal<std::recursive_mutex>();
  std::vector<Report> reports_;
};

inline void count(std::string kind, int64_t bytes = 0) {
  DeviceLock lock;
  unsent_reports->push_back({std::move(kind), bytes, false});
}

inline void report_hazard(std::string text) {
  DeviceLock lock;
  unsent_reports->push_back({std::move(text), 0, true});
}

// A number of bytes, and the highest that it has been.
struct Gauge {
  int64_t current = 0;
  int64_t peak = 0;

  void add(int64_t bytes) {
    current += bytes;
    peak = std::max(peak, current);
  }

  void reset_peak() { peak = current; }
};

}  // namespace sim
