"""What the device has counted and found, and the lines of Python that caused it."""

import contextlib
import ctypes
import re
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path

from simulated_device import native
from simulated_device.third_party import is_known_hazard

# Frames that only pass a call on.
_PLUMBING = re.compile(
    r"/(torch|deepspeed/comm|deepspeed/accelerator)/|/(contextlib|nvtx)\.py$|^<frozen"
    r"|/simulated_device/(?!checks/)"
)
_FRAMES_IN_A_HAZARD = 4

# Autograd reports from a thread of its own. The garbage collector may free a tensor while the lock is held.
_lock = threading.RLock()
_calls = Counter()
_bytes = Counter()
_sites = defaultdict(Counter)
_hazards = Counter()
_third_party_hazards = Counter()
_traces = {}


def _call_site(depth):
    sites = []
    frame = sys._getframe()
    while frame and len(sites) < depth:
        code = frame.f_code
        if not _PLUMBING.search(code.co_filename):
            path = Path(code.co_filename)
            sites.append(f"{path.parent.name}/{path.name}:{frame.f_lineno} {code.co_name}")
        frame = frame.f_back
    return " < ".join(sites) or "autograd"


def count(kind, size):
    site = _call_site(1)
    with _lock:
        _calls[kind] += 1
        _bytes[kind] += size
        _sites[kind][site] += 1
        for events in _traces.values():
            events.append((kind, size))


def _report_hazard(description):
    text = f"{description} @ {_call_site(_FRAMES_IN_A_HAZARD)}"
    found = _third_party_hazards if is_known_hazard(text) else _hazards
    with _lock:
        found[text] += 1


@native.Listener
def listener(text, size, is_hazard):
    if is_hazard:
        _report_hazard(text.decode())
    else:
        count(text.decode(), size)


def counters():
    """A snapshot of everything since `install()`, which JSON can hold. Taking it is not a sync."""
    memory = (ctypes.c_int64 * 4)()
    native.library().sim_read_memory(memory)
    with _lock:
        return {
            "calls": dict(_calls),
            "bytes": dict(_bytes),
            "sites": {kind: dict(sites) for kind, sites in _sites.items()},
            "hazards": dict(_hazards),
            "third_party_hazards": dict(_third_party_hazards),
            "memory": dict(zip(("device", "device_peak", "pinned", "pinned_peak"), memory, strict=True)),
        }


def reset_peaks():
    native.library().sim_reset_peaks()


def drain():
    """End the copies in flight, without counting a sync. A host write to one of them shows only when it ends."""
    native.library().sim_drain()


@contextlib.contextmanager
def trace():
    """A list that gets `(kind, bytes)` for each copy, sync and collective of any thread, in order."""
    events = []
    with _lock:
        _traces[id(events)] = events
    try:
        yield events
    finally:
        with _lock:
            del _traces[id(events)]
