"""Small programs that test the device itself: `python -m simulated_device scenarios.py RESULTS_FILE`.

Each fault runs as planted and as corrected. Corrected, it returns 4.
"""

import json
import mmap
import sys
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch.accelerator import current_stream, synchronize

import simulated_device

MIB = 2**20
FAULTS = []
MEASUREMENTS = []


def fault(function):
    FAULTS.append(function)
    return function


def measurement(function):
    MEASUREMENTS.append(function)
    return function


def device_ones():
    return torch.ones(4, device="sim")


def side_stream():
    """A new stream that is ordered after what the current one has queued."""
    stream = torch.Stream()
    stream.wait_stream(current_stream())
    return stream


def mapped_floats(size):
    return torch.frombuffer(mmap.mmap(-1, size), dtype=torch.float32)


def register(tensor):
    get_accelerator().register_host_memory(tensor.data_ptr(), tensor.nbytes)


def unregister(address):
    get_accelerator().unregister_host_memory(address)


@fault
def read_target_of_download(corrected):
    # The old contents are right already, so a stale read would pass.
    host = torch.ones(4, pin_memory=True)
    host.copy_(device_ones(), non_blocking=True)
    if corrected:
        current_stream().synchronize()
    return host.sum()


@fault
def read_during_second_download(corrected):
    host = torch.empty(4, pin_memory=True)
    host.copy_(device_ones(), non_blocking=True)
    first = current_stream().record_event()
    host.copy_(device_ones(), non_blocking=True)
    second = current_stream().record_event()
    (second if corrected else first).synchronize()
    return host.sum()


@fault
def overwrite_source_of_upload(corrected):
    host = torch.ones(4, pin_memory=True)
    device = host.to("sim", non_blocking=True)
    if corrected:
        current_stream().record_event().synchronize()
    host.zero_()
    return device.sum().item()


@fault
def overwrite_target_of_download(corrected):
    host = torch.empty(4, pin_memory=True)
    host.copy_(device_ones(), non_blocking=True)
    if corrected:
        synchronize()
    host[0] = 1
    synchronize()
    return host.sum()


@fault
def share_host_buffer_between_streams(corrected):
    host = torch.empty(4, pin_memory=True)
    host.copy_(device_ones(), non_blocking=True)
    with side_stream() if corrected else torch.Stream():
        return host.to("sim", non_blocking=True).sum().item()


@fault
def read_on_another_stream(corrected):
    values = device_ones()
    written = torch.Event()
    written.record()
    with torch.Stream() as stream:
        if corrected:
            stream.wait_event(written)
        return values.sum().item()


@fault
def write_while_another_stream_reads(corrected):
    values = device_ones()
    with side_stream() as stream:
        total = values.sum()
    if corrected:
        current_stream().wait_stream(stream)
    values.zero_()
    synchronize()
    return total


@fault
def fill_fresh_block_on_another_stream(corrected):
    # This work may still be running in the memory that `fresh` gets.
    device_ones()
    fresh = torch.empty(4, device="sim")
    with side_stream() if corrected else torch.Stream():
        fresh.fill_(1)
    synchronize()
    return fresh.sum()


@fault
def free_without_record_stream(corrected):
    values = device_ones()
    with side_stream() as stream:
        host = values.to("cpu", non_blocking=True)
    if corrected:
        values.record_stream(stream)
    del values
    synchronize()
    return host.sum()


@fault
def free_without_waiting(corrected):
    values = device_ones()
    with side_stream() as stream:
        host = values.to("cpu", non_blocking=True)
    if corrected:
        current_stream().wait_stream(stream)
    else:
        # Another stream than the one that reads it.
        values.record_stream(torch.Stream())
    del values
    synchronize()
    return host.sum()


@fault
def unregister_during_copy(corrected):
    host = mapped_floats(16).fill_(1)
    register(host)
    device = host.to("sim", non_blocking=True)
    if corrected:
        synchronize()
    unregister(host.data_ptr())
    return device.sum()


@fault
def unmap_during_copy(corrected):
    host = mapped_floats(16).fill_(1)
    address = host.data_ptr()
    register(host)
    device = host.to("sim", non_blocking=True)
    if corrected:
        synchronize()
    del host
    synchronize()
    unregister(address)
    return device.sum()


@fault
def register_twice(corrected):
    host = mapped_floats(32).fill_(0.5)
    second = host[4:] if corrected else host[3:]
    register(host[:4])
    try:
        register(second)
        unregister(second.data_ptr())
    finally:
        unregister(host.data_ptr())
    return host.sum()


@fault
def copy_past_registered_range(corrected):
    host = mapped_floats(16).fill_(1)
    register(host if corrected else host[:2])
    try:
        return host.to("sim").sum()
    finally:
        unregister(host.data_ptr())


@fault
def use_result_of_async_collective(corrected):
    values = device_ones()
    work = dist.all_reduce(values, async_op=True)
    if corrected:
        work.wait()
    return values.sum()


@fault
def reduce_host_tensor(corrected):
    values = device_ones() if corrected else torch.ones(4)
    dist.all_reduce(values)
    return values.sum()


@fault
def mix_devices(corrected):
    # A host tensor of no dimensions is allowed.
    factor = torch.tensor(1.0) if corrected else torch.ones(4)
    return (device_ones() * factor).sum()


@fault
def use_host_generator(corrected):
    generator = torch.Generator("sim" if corrected else "cpu")
    return device_ones().bernoulli_(1.0, generator=generator).sum()


@fault
def allocate_on_other_device(corrected):
    return torch.ones(4, device="sim:0" if corrected else "sim:1").cpu().sum()


@fault
def exceed_capacity(corrected):
    large = torch.empty((60 if corrected else 65) * MIB, dtype=torch.uint8, device="sim")
    return large[:4].fill_(1).sum()


@measurement
def traffic():
    pinned = torch.ones(100, pin_memory=True)
    halves = torch.empty(100, dtype=torch.bfloat16, pin_memory=True)
    before = simulated_device.counters()
    with simulated_device.trace() as events:
        device = torch.ones(100).to("sim")
        device.copy_(pinned, non_blocking=True)
        device[:10].copy_(pinned[:10], non_blocking=True)
        events.append(("mark", 0))
        halves.copy_(device, non_blocking=True)
        halves.copy_(device)
        current_stream().record_event().synchronize()
        current_stream().synchronize()
        synchronize()
        device[0].item()
        dist.all_reduce(device)
        dist.all_gather_into_tensor(device[:20], device[20:40])
    after = simulated_device.counters()
    # Outside the trace.
    synchronize()
    sites = {kind: Counter(after["sites"][kind]) - Counter(before["sites"].get(kind)) for kind in after["sites"]}
    return {
        "events": events,
        "calls": Counter(after["calls"]) - Counter(before["calls"]),
        "bytes": Counter(after["bytes"]) - Counter(before["bytes"]),
        "sites": sites,
    }


@measurement
def round_trip():
    host = torch.arange(4, device="sim").to("cpu", non_blocking=True)
    return host.to("sim", non_blocking=True).tolist()


@measurement
def lazy_conjugate():
    conjugate = torch.tensor([1 + 2j], device="sim").conj()
    return [torch.view_as_real(conjugate.clone()).tolist(), conjugate.imag.clone().tolist()]


@measurement
def pinned_memory():
    start = simulated_device.counters()["memory"]["pinned"]

    def growth(name="pinned"):
        return simulated_device.counters()["memory"][name] - start

    seen = {}
    block = torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True)
    seen["3 MiB from torch"] = growth()
    del block
    seen["freed"] = growth()
    torch.empty(5 * MIB // 2, dtype=torch.uint8, pin_memory=True)
    seen["reused for 2.5 MiB"] = growth()
    mapped = mapped_floats(3 * MIB)
    register(mapped)
    seen["3 MiB registered"] = growth()
    seen["is_pinned while registered"] = mapped[1000:].is_pinned()
    unregister(mapped.data_ptr())
    seen["unregistered"] = growth()
    seen["is_pinned afterwards"] = mapped.is_pinned()
    seen["peak"] = growth("pinned_peak")
    simulated_device.reset_peaks()
    seen["peak after a reset"] = growth("pinned_peak")
    return seen


@measurement
def device_memory():
    simulated_device.reset_peaks()
    kept = torch.empty(MIB, dtype=torch.uint8, device="sim")
    kept.to(torch.int16)
    torch.accelerator.empty_cache()
    memory = simulated_device.counters()["memory"]
    return {
        "get_memory_info": torch.accelerator.get_memory_info(),
        "mem_get_info": torch.get_device_module().mem_get_info(),
        "available_memory": get_accelerator().available_memory(),
        "max_memory_allocated": torch.accelerator.max_memory_allocated(),
        "device": memory["device"],
        "device_peak": memory["device_peak"],
    }


@measurement
def groups():
    on_device = torch.ones(1, device="sim")
    dist.all_reduce(on_device, group=dist.new_group())
    on_host = torch.ones(1)
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(on_host, group=gloo)
    dist.barrier(gloo)
    objects = [None]
    dist.all_gather_object(objects, "word")
    return {
        "bound": str(dist.group.WORLD.bound_device_id),
        "device": on_device.tolist(),
        "gloo": on_host.tolist(),
        "objects": objects,
    }


@measurement
def capabilities():
    module = torch.get_device_module()
    seen = {
        "accelerator": torch.accelerator.current_accelerator().type,
        "deepspeed": get_accelerator().current_device_name(),
        "bf16": module.is_bf16_supported(including_emulation=False),
    }

    with torch.Stream() as stream:
        inside = current_stream()
    seen["stream is set inside and restored"] = [inside == stream, current_stream() == module.default_stream()]

    device_ones()
    event = current_stream().record_event()
    had_ended = event.query()
    synchronize()
    seen["event has ended before and after a sync"] = [had_ended, event.query()]

    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    layers[1].weight = layers[0].weight
    layers.to("sim")
    seen["weights stay tied"] = layers[1].weight is layers[0].weight

    host_state = torch.get_rng_state()
    device_state = module.get_rng_state()
    dropped = torch.nn.functional.dropout(torch.ones(100, device="sim"))
    seen["host generator is untouched"] = torch.equal(torch.get_rng_state(), host_state)
    module.set_rng_state(device_state)
    seen["random state is restored"] = torch.equal(torch.nn.functional.dropout(torch.ones_like(dropped)), dropped)
    return seen


def outcome(scenario, corrected):
    before = Counter(simulated_device.counters()["hazards"])
    value = None
    error = None
    try:
        # As text, since JSON has no NaN.
        value = str(float(scenario(corrected)))
    except RuntimeError as raised:
        error = f"{type(raised).__name__}: {raised}"
    simulated_device.drain()
    hazards = Counter(simulated_device.counters()["hazards"]) - before
    return {"value": value, "error": error, "hazards": list(hazards)}


def main(results_file):
    backend = get_accelerator().communication_backend_name()
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("sim", 0))
    results = {"measurements": {}, "faults": {}}
    for function in MEASUREMENTS:
        results["measurements"][function.__name__] = function()
    for function in FAULTS:
        results["faults"][function.__name__] = {
            "corrected": outcome(function, corrected=True),
            "planted": outcome(function, corrected=False),
        }
    dist.destroy_process_group()
    results_file.write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
