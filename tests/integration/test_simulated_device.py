"""The simulated device finds planted faults, passes their corrected twins, and counts exactly.

The scenarios are in simulated_device/checks/. They need a process of their own, and share one launch.
"""

import json
import sys

import pytest

import launching
from cases import RunLog, callback, train_all

SCENARIOS = launching.SUPPORT / "simulated_device" / "checks" / "scenarios.py"
MIB = 2**20

HAZARDS = {
    "overwrite_source_of_upload": "the host wrote the source of an upload in flight",
    "overwrite_target_of_download": "the host wrote the target of a download in flight",
    "share_host_buffer_between_streams": "unordered copies share host memory",
    "read_on_another_stream": "stream race: a read by aten::sum on a side stream is not ordered after a write",
    "write_while_another_stream_reads": "stream race: a write by aten::zero_ on the default stream is not ordered",
    "fill_fresh_block_on_another_stream": "is not ordered after a write by the block's last owner",
    "free_without_record_stream": "early free: a block of the default stream still has a read by a download",
    "free_without_waiting": "early free: a block of the default stream still has a read by a download",
    "unregister_during_copy": "host memory was unregistered with a copy in flight",
    "unmap_during_copy": "registered memory was unmapped with a copy in flight",
    "use_result_of_async_collective": "is not ordered after a write by a collective",
    "allocate_on_other_device": "an allocation on another rank's device",
}
ERRORS = {
    "mix_devices": "RuntimeError: Expected all tensors to be on the same device",
    "use_host_generator": "RuntimeError: Expected a 'sim' device type for generator",
    "reduce_host_tensor": "RuntimeError: No backend type associated with device type cpu",
    "register_twice": "RuntimeError: part or all of the requested memory range is already mapped",
    "copy_past_registered_range": "RuntimeError: invalid argument",
    "exceed_capacity": "OutOfMemoryError: The simulated device is out of memory",
}
WRONG_VALUES = ["read_target_of_download", "read_during_second_download"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    results = tmp_path_factory.mktemp("simulated-device") / "results.json"
    command = [sys.executable, "-m", "simulated_device", SCENARIOS, results]
    process = launching.run(command, SIMULATED_DEVICE_BYTES=str(64 * MIB))
    assert results.exists(), process.stdout
    return process, json.loads(results.read_text())


@pytest.fixture(scope="module")
def faults(launch):
    return launch[1]["faults"]


@pytest.fixture(scope="module")
def measured(launch):
    return launch[1]["measurements"]


@pytest.mark.parametrize("name", HAZARDS)
def test_a_planted_hazard_is_reported_with_its_line(faults, name):
    (hazard,) = faults[name]["planted"]["hazards"]
    description, site = hazard.split(" @ ")
    assert HAZARDS[name] in description
    assert "scenarios.py:" in site and name in site


@pytest.mark.parametrize("name", ERRORS)
def test_what_cuda_refuses_is_refused(faults, name):
    assert faults[name]["planted"]["error"].startswith(ERRORS[name])


@pytest.mark.parametrize("name", WRONG_VALUES)
def test_a_download_cannot_be_read_before_a_sync(faults, name):
    assert faults[name]["planted"]["value"] == "nan"


@pytest.mark.parametrize("name", [*HAZARDS, *ERRORS, *WRONG_VALUES])
def test_the_corrected_twin_is_clean(faults, name):
    assert faults[name]["corrected"] == {"value": "4.0", "error": None, "hazards": []}


def test_a_program_with_hazards_fails_and_lists_them(launch):
    process, _ = launch
    assert process.returncode == 1
    assert "Traceback" not in process.stdout
    for description in HAZARDS.values():
        assert description in process.stdout


def test_copies_syncs_and_collectives_are_counted_exactly_and_in_order(measured):
    traffic = measured["traffic"]
    assert traffic["events"] == [
        ["h2d blocking pageable", 400],
        ["h2d async pinned", 400],
        ["h2d async pinned", 40],
        ["mark", 0],
        # As on CUDA, a non-blocking copy converts on the device, and a blocking one in a pageable temporary.
        ["d2h async pinned", 200],
        ["d2h blocking pageable", 400],
        ["sync event", 0],
        ["sync stream", 0],
        ["sync device", 0],
        ["sync _local_scalar_dense", 0],
        ["collective allreduce", 400],
        ["collective all_gather_single", 80],
    ]
    assert traffic["calls"]["h2d async pinned"] == 2
    assert traffic["bytes"]["h2d async pinned"] == 440
    assert sum(traffic["calls"].values()) == 11
    assert sum(traffic["bytes"].values()) == 1920
    assert [site.split()[-1] for site in traffic["sites"]["h2d async pinned"]] == ["traffic", "traffic"]


def test_a_stream_sees_a_download_that_the_host_does_not_yet(measured):
    assert measured["round_trip"] == [0, 1, 2, 3]


def test_a_copy_resolves_a_lazy_conjugate(measured):
    """The backward pass of Qwen-Image's rotary embedding has one."""
    assert measured["lazy_conjugate"] == [[[1, -2]], [-2]]


def test_pinned_memory_is_counted_as_cuda_holds_it(measured):
    assert measured["pinned_memory"] == {
        "3 MiB from torch": 4 * MIB,
        "freed": 4 * MIB,
        "reused for 2.5 MiB": 4 * MIB,
        "3 MiB registered": 7 * MIB,
        "is_pinned while registered": True,
        "unregistered": 4 * MIB,
        "is_pinned afterwards": False,
        "peak": 7 * MIB,
        "peak after a reset": 4 * MIB,
    }


def test_torch_and_deepspeed_see_the_device_s_memory(measured):
    assert measured["device_memory"] == {
        "get_memory_info": [63 * MIB, 64 * MIB],
        "mem_get_info": [63 * MIB, 64 * MIB],
        "available_memory": 63 * MIB,
        "max_memory_allocated": 3 * MIB,
        "device": MIB,
        "device_peak": 3 * MIB,
    }


def test_groups_can_be_made_after_a_device_id(measured):
    assert measured["groups"] == {"bound": "sim:0", "device": [1.0], "gloo": [1.0], "objects": ["word"]}


def test_the_device_answers_as_cuda_does(measured):
    assert measured["capabilities"] == {
        "accelerator": "sim",
        "deepspeed": "sim:0",
        "bf16": True,
        "stream is set inside and restored": [True, True],
        "event has ended before and after a sync": [False, True],
        "weights stay tied": True,
        "host generator is untouched": True,
        "random state is restored": True,
    }


def test_a_missing_sync_fails_a_training_run_whose_losses_are_right(language_job, tmp_path):
    run = language_job | {"max_steps": 2, "global_batch_size": 4, "micro_batch_size": 2, "checkpoint.enabled": False}
    cases = [
        run
        | {"output_dir": tmp_path / name, "callbacks": [callback(f"simulated_device.checks.planted_callbacks.{name}")]}
        for name in ("UploadsSafely", "ReusesItsBufferTooEarly")
    ]
    with pytest.raises(AssertionError) as failure:
        train_all(1, cases, tmp_path, device="sim")
    hazards = [line for line in str(failure.value).splitlines() if "hazard on the simulated device" in line]
    # One for each step of the faulty run, and so none in the other.
    assert len(hazards) == 1, failure.value
    assert "(2x): the host wrote the source of an upload in flight" in hazards[0]
    losses = RunLog(tmp_path / "UploadsSafely").column("loss")
    assert len(losses) == 2
    assert RunLog(tmp_path / "ReusesItsBufferTooEarly").column("loss") == losses
