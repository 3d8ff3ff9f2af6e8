"""Stop anywhere and resume on any layout."""

import shutil

import pytest
import torch

from cases import RunLog, assert_same_bits, train_all
from dstrainer.optim.moments import BLOCK, Moments
from layouts import layout
from probes import load_dump, probe
from toy_task import TOY

STEPS = 26
RUN = TOY | {"max_steps": STEPS, "ema.decay": 0.9, "schedule.name": "linear", "callbacks": [probe("Dump")]}
NOISY = {"task.dropout": 0.2, "task.batch_norm": True, "max_steps": 7, "ema.every": 2, "validation.every": 3}
SAME_LAYOUT = {
    "host-8bit": {"deepspeed": "zero2_offload", "precision": "bf16"},
    "zero3": {"deepspeed": "zero3_offload_all", "precision": "bf16", "ema.placement": "sharded"},
    "bitsandbytes": {"deepspeed": "zero2"},
    "fp16": {"deepspeed": "zero3", "precision": "fp16", "optimizer.name": "adamw"},
    "aliased-masters": {"deepspeed": "zero3", "validation.weights": "both"},
    "came": {"deepspeed": "zero0", "optimizer.name": "came"},
}

# A run goes to step 3 on two ranks, to step 6 on three, and to its end on one.
LEGS = [(2, 3), (3, 6), (1, None)]
ADAMW, EIGHT_BIT = {"optimizer.name": "adamw"}, {"optimizer.name": "adamw8bit", "precision": "bf16"}
SHARDED = {"ema.placement": "sharded"}
JOURNEYS = {
    "adamw-2-3-2": (ADAMW, [("round_robin", {}), ("sub_groups", SHARDED | {"micro_batch_size": 1}), ("zero2", {})]),
    "adamw-3-2-3": (ADAMW, [("zero3", SHARDED), ("round_robin", {}), ("zero3_offload_all", {"micro_batch_size": 5})]),
    "adamw-0-1-0": (ADAMW, [("zero0", SHARDED), ("zero1", SHARDED), ("zero0", {})]),
    "8bit-2-3-2": (EIGHT_BIT, [("round_robin", {}), ("sub_groups", SHARDED), ("zero2_offload", {})]),
    "8bit-3-2-3": (EIGHT_BIT, [("zero3_offload", SHARDED), ("round_robin", {}), ("zero3_offload", {})]),
    "bitsandbytes": (EIGHT_BIT, [("zero2", {}), ("zero3", {}), ("zero1", {})]),
    "all-optimizers": ({}, [("zero2_offload", ADAMW), ("zero3_offload", {}), ("zero2", {})]),
    "and-back": ({}, [("zero3", {}), ("zero2_offload", {}), ("zero3", ADAMW)]),
    "precisions": (ADAMW, [("zero2", {}), ("zero3_offload", {"precision": "fp16"}), ("zero2", {"precision": "bf16"})]),
}

LARGE = TOY | {"task.outputs": 40_000, "task.train_teacher": True, "max_steps": 3, "callbacks": [probe("BytesRead")]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    for leg, (world_size, stop) in enumerate(LEGS):
        cases = []
        for name, (shared, legs) in JOURNEYS.items():
            options = RUN | shared | legs[leg][1] | {"deepspeed": layout(legs[leg][0], folder)}
            cases.append(options | {"output_dir": folder / name, "stop_at_step": stop})
            if leg == 0:
                cases.append(options | {"output_dir": folder / f"{name}-unbroken"})
        for name, options in SAME_LAYOUT.items() if leg == 0 else ():
            counters = [probe("Dump"), probe("Counter"), probe("Counter", increment=10)]
            options = RUN | NOISY | options | {"callbacks": counters, "output_dir": folder / f"same-{name}"}
            cases += [
                options | {"stop_at_step": 3},
                options,
                options | {"output_dir": folder / f"same-{name}-unbroken"},
            ]
        if leg < 2:
            cases.append(LARGE | {"output_dir": folder / "large", "stop_at_step": leg + 1})
        train_all(world_size, cases, folder)
    yield lambda name: RunLog(folder / name)
    shutil.rmtree(folder)


def without_measurements(run):
    measured = ("_seconds", "_per_second", "_bytes")
    return [{key: v for key, v in record.items() if not key.endswith(measured)} for record in run.records]


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_same_layout_is_bit_for_bit(runs, name):
    resumed, unbroken = runs(f"same-{name}"), runs(f"same-{name}-unbroken")
    assert "Resumed from" in resumed.text
    assert without_measurements(resumed) == without_measurements(unbroken)
    assert resumed.column("counted_by_10")[-1] == 70
    for final in ("final", "final-ema"):
        assert_same_bits(resumed.weights(final), unbroken.weights(final))
    for file in unbroken.checkpoint(7).glob("*.safetensors"):
        assert (resumed.checkpoint(7) / file.name).read_bytes() == file.read_bytes(), file.name


def handovers(run):
    return [(load_dump(run.folder, "end", step), load_dump(run.folder, "start", step)) for step in (3, 6)]


@pytest.mark.parametrize("name", [name for name in JOURNEYS if name != "precisions"])
def test_masters_average_and_weights_load_exactly(runs, name):
    for saved, loaded in handovers(runs(name)):
        assert {"student/gain", "student/stem.weight", "teacher/0.weight"} <= saved["masters"].keys()
        for kind in ("masters", "ema", "weights", "buffers", "steps"):
            assert_same_bits(loaded[kind], saved[kind])


def test_masters_survive_a_change_of_precision(runs):
    for saved, loaded in handovers(runs("precisions")):
        for key in saved["steps"]:
            assert_same_bits(loaded["masters"][key], saved["masters"][key])
            assert_same_bits(loaded["weights"][key].flatten(), saved["masters"][key].to(loaded["weights"][key].dtype))


def blocks(dump):
    """The bytes of each 8-bit block, or of each part of one that a rank boundary cuts."""
    found = {}
    for key, offset, length, encoding, tensors in dump["moments"]:
        moments = Moments(encoding, offset, length, tensors)
        for first in range(offset - offset % BLOCK, offset + length, BLOCK) if encoding != "fp32" else ():
            start, stop = max(first, offset), min(first + BLOCK, offset + length)
            found[key, start, stop] = moments.narrow(start, stop).tensors
    return found


@pytest.mark.parametrize("name", ["8bit-2-3-2", "8bit-3-2-3", "bitsandbytes"])
def test_uncut_blocks_keep_their_bytes(runs, name):
    for saved, loaded in handovers(runs(name)):
        before, after = blocks(saved), blocks(loaded)
        uncut = before.keys() & after.keys()
        assert 60 < len(uncut) < len(before), "some blocks must be cut, and most not"
        assert_same_bits({block: after[block] for block in uncut}, {block: before[block] for block in uncut})


def decoded_moments(dump):
    pieces = {}
    for key, offset, *rest in sorted(dump["moments"], key=lambda piece: piece[:2]):
        pieces.setdefault(key, {})[offset] = Moments(rest[1], offset, rest[0], rest[2]).decode()
    return {key: [torch.cat(moment) for moment in zip(*parts.values(), strict=True)] for key, parts in pieces.items()}


@pytest.mark.parametrize("name", JOURNEYS)
def test_moments_carry_over(runs, name):
    for saved, loaded in handovers(runs(name)):
        before, after = decoded_moments(saved), decoded_moments(loaded)
        for key in before:
            for old, new in zip(before[key], after[key], strict=True):
                assert (new - old).norm() <= (0 if name.startswith("adamw") else 0.04) * old.norm(), key


@pytest.mark.parametrize("name", JOURNEYS)
def test_later_losses_are_the_unbroken_runs(runs, name):
    resumed, unbroken = runs(name), runs(f"{name}-unbroken")
    tolerance = {"abs": 1e-5} if name.startswith("adamw") else {"rel": 0.02 if name == "precisions" else 0.01}
    assert resumed.steps_with("loss") == list(range(1, STEPS + 1))
    assert resumed.column("lr") == unbroken.column("lr")
    assert resumed.column("loss") == pytest.approx(unbroken.column("loss"), **tolerance)
    assert "world size was 2, and is now 3" in resumed.text


def test_each_of_three_ranks_reads_about_a_third(runs):
    run = runs("large")
    stored = sum(file.stat().st_size for file in run.checkpoint(1).glob("*.safetensors"))
    assert stored / 3 < run.column("bytes_read")[-1] < 0.42 * stored
