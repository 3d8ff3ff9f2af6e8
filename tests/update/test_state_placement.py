"""Split or whole, in memory or on disk, hidden or blocking: the state is the same, bit for bit."""

import json
import shutil

import pytest
import torch

from cases import RunLog, assert_same_bits, callback, train_all, train_here
from dstrainer import Callback, TrainingError, UserError
from dstrainer.training import setup
from dstrainer.training.checkpointing import snapshot
from dstrainer.training.checkpointing.snapshot import as_json
from duel_task import DUEL
from kernel_cases import ties_away
from layouts import layout
from probes import load_dump, probe
from toy_task import TOY

STEPS = 6
PLAIN = {"split_masters": False, "overlap_update": False}
MODES = {
    "plain": PLAIN,
    "default": {},
    "disk": {"offload_dir": "DIR"},
    "whole-disk-blocking": PLAIN | {"offload_dir": "DIR"},
    "part-disk": {"offload_dir": "DIR", "host_state_budget": "20KB"},
}
WATCHED = [callback("offload_probes.SlowUpdate"), callback("offload_probes.LogsWeights"), probe("Dump")]
SHARED = {"precision": "bf16", "max_steps": STEPS, "checkpoint.every": 3, "checkpoint.keep": 0, "callbacks": WATCHED}
# Clipped, with a batch that is skipped, unused and tied parameters, and a rank-0 EMA.
JOBS = {
    "toy": TOY | SHARED | {"task.poisoned": [7], "max_grad_norm": 0.5, "ema.decay": 0.9},
    "duel": DUEL | SHARED | {"task.rhythm": "both", "ema.placement": "sharded"},
}
# Each job's layout on that many ranks.
LAYOUTS = {
    1: [("toy", "zero2_offload"), ("toy", "sub_groups"), ("duel", "zero2_offload")],
    2: [("toy", "zero2_offload"), ("duel", "sub_groups")],
    3: [("toy", "sub_groups")],
}


def options_for(folder, job, name, mode, run=None):
    own = {key: folder / "scratch" if value == "DIR" else value for key, value in MODES[mode].items()}
    options = (
        JOBS[job] | own | {"deepspeed": layout(name, folder), "output_dir": folder / (run or f"{job}-{name}-{mode}")}
    )
    if (job, name) == ("toy", "zero2_offload"):
        options["task"] = "offload_probes.Reaching"
    return options


@pytest.fixture(
    scope="module",
    params=[(1, "cpu"), (2, "cpu"), (3, "cpu"), (1, "sim"), (2, "sim"), (1, "cuda"), (2, "cuda")],
    ids=lambda each: f"{each[1]}{each[0]}",
)
def runs(request, tmp_path_factory):
    ranks, device = request.param
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA device(s)")
    folder = tmp_path_factory.mktemp(f"{device}-{ranks}")
    modes = list(MODES) if (ranks, device) == (1, "cpu") else ["plain", "default", "disk"]
    layouts = LAYOUTS[ranks] if device == "cpu" else {1: LAYOUTS[1][:1], 2: LAYOUTS[3]}[ranks]
    cases = [options_for(folder, job, name, mode) for job, name in layouts for mode in modes]
    # One run that changes its mode at every step.
    job, name = layouts[0]
    for step, mode in enumerate(["default", "whole-disk-blocking", "part-disk", "plain"], start=2):
        cases.append(options_for(folder, job, name, mode, "changing") | {"stop_at_step": step if step < 5 else None})
    train_all(ranks, cases, folder, device=device)
    return folder, layouts, modes


def state_of(run):
    dump = load_dump(run, "end", STEPS)
    moments = {(key, offset): tensors for key, offset, _, _, tensors in dump["moments"]}
    return {"moments": moments} | {kind: dump[kind] for kind in ("masters", "ema", "weights", "steps")}


def test_every_mode_gives_the_same_state_and_the_same_log(runs):
    folder, layouts, modes = runs
    for job, name in layouts:
        plain = RunLog(folder / f"{job}-{name}-plain")
        assert min(plain.column("grad_norm")) > JOBS[job]["max_grad_norm"]
        assert bool(plain.column("skipped")) == (job == "toy")
        assert len(set(plain.column("weight_sum"))) == 4
        for mode in modes[1:]:
            run = RunLog(folder / f"{job}-{name}-{mode}")
            assert_same_bits(state_of(run.folder), state_of(plain.folder))
            for column in ("loss", "grad_norm", "val_loss", "weight_sum"):
                assert run.column(column) == plain.column(column), (job, name, mode, column)


def test_every_mode_writes_the_same_checkpoint(runs):
    folder, layouts, modes = runs
    for job, name in layouts:
        shards = []
        for mode in modes:
            files = RunLog(folder / f"{job}-{name}-{mode}").checkpoint(3).glob("*.safetensors")
            shards.append({file.name: file.read_bytes() for file in files})
        assert "master-00000.safetensors" in shards[0]
        assert all(each == shards[0] for each in shards)


def test_a_checkpoint_of_any_mode_resumes_in_any_other(runs):
    folder, [(job, name), *_], _ = runs
    assert_same_bits(state_of(folder / "changing"), state_of(folder / f"{job}-{name}-plain"))


def test_the_modes_are_in_force_and_leave_no_file(runs):
    folder, layouts, _ = runs
    job, name = layouts[-1]
    plain, disk = (RunLog(folder / f"{job}-{name}-{mode}") for mode in ("plain", "disk"))
    assert "split masters           off" in plain.text and "overlapped update       off" in plain.text
    assert "split masters           on" in disk.text and "overlapped update       on" in disk.text
    assert "state on disk" in disk.text and "state on disk" not in plain.text
    assert plain.column("optimizer_wait_seconds") == plain.column("optimizer_seconds")
    assert not list((folder / "scratch").iterdir())


def test_weights_are_updated_in_the_order_of_their_use(tmp_path):
    options = {"task": "routed_tasks.Routed", "max_steps": 3, "global_batch_size": 13, "micro_batch_size": 13}
    options |= {"precision": "fp32", "callbacks": [callback("offload_probes.SlowUpdate")], "output_dir": tmp_path}
    train_here(options)
    modules = [key.split("/")[1].split(".")[0] for key in (tmp_path / "order-0.txt").read_text().split()]
    # The model makes them in the order head, layers, stem, never.
    assert (modules[0], modules[-1]) == ("stem", "never")


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("call", ["preadv", "pwritev"])
def test_a_failing_drive_ends_the_run_and_no_later_state_is_saved(tmp_path, call, overlap):
    options = TOY | {"precision": "bf16", "max_steps": 4, "checkpoint.every": 2, "overlap_update": overlap}
    options |= {"offload_dir": tmp_path / "scratch"}
    failing = {"callbacks": [callback("offload_probes.FailingDrive", call=call, step=2)]}
    with pytest.raises(TrainingError, match=r"optimizer's state in .*scratch failed: Input/output error"):
        train_here(options | failing | {"output_dir": tmp_path / "run"})
    run = RunLog(tmp_path / "run")
    assert run.checkpoints == [2]
    for name in ("run", "undisturbed"):
        train_here(options | {"output_dir": tmp_path / name})
    assert_same_bits(run.weights(), RunLog(tmp_path / "undisturbed").weights())


def test_a_failed_last_update_is_not_saved_and_not_passed_over(tmp_path):
    options = TOY | {"max_steps": 2, "offload_dir": tmp_path, "output_dir": tmp_path / "run", "task": "toy_task.Toy"}
    options |= {"callbacks": [callback("offload_probes.FailingDrive", call="pwritev", step=1)]}
    for is_enabled in (True, False):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        with pytest.raises(TrainingError, match="Writing the optimizer's state"):
            train_here(options | {"checkpoint.enabled": is_enabled})
        assert RunLog(tmp_path / "run").checkpoints == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deepspeed": "zero3", "offload_dir": "x"}, "needs lean offload, but the optimizer is not offloaded"),
        ({"deepspeed": "zero3_nvme", "lean_offload": False}, "needs lean offload, but --lean_offload is false"),
        ({"host_state_budget": "1GiB"}, "needs a place for the rest of the state"),
        ({"deepspeed": "zero3_nvme", "host_state_budget": "much"}, "is not a size"),
        ({"offload_dir": "/dev/null/below"}, "Cannot keep state in /dev/null/below"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_here(TOY | options | {"output_dir": tmp_path})


@pytest.mark.parametrize("stage", [2, 3])
def test_an_nvme_config_as_deepspeeds_users_write_it(tmp_path, stage):
    block = {"device": "nvme", "nvme_path": str(tmp_path / "nvme"), "pin_memory": True, "buffer_count": 4}
    block |= {"pipeline_read": True, "pipeline_write": True, "fast_init": False}
    aio = {"block_size": 1048576, "queue_depth": 8, "single_submit": False, "overlap_events": True}
    file = tmp_path / "ds.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": stage, "offload_optimizer": block}, "aio": aio}))
    for name, config in {"file": file, "preset": "zero3_nvme", "memory": f"zero{stage}_offload"}.items():
        train_here(TOY | {"deepspeed": config, "max_steps": 2, "output_dir": tmp_path / name})
    assert f"in {tmp_path / 'nvme'} (" in RunLog(tmp_path / "file").text
    assert f"in {tmp_path / 'preset'} (" in RunLog(tmp_path / "preset").text
    assert_same_bits(RunLog(tmp_path / "file").weights(), RunLog(tmp_path / "memory").weights())


def test_a_run_that_began_before_split_masters_keeps_its_rounding_until_told_otherwise(tmp_path, monkeypatch):
    # An eighth of these weights are ties.
    options = TOY | {
        "task": "offload_probes.FromFp16",
        "precision": "bf16",
        "max_steps": 4,
        "callbacks": [probe("Dump")],
    }
    options |= {"optimizer.lr": 0.0, "output_dir": tmp_path}
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "as_json", lambda value, origin: without_new_options(as_json(value, origin)))
        patch.setattr(setup, "as_json", snapshot.as_json)
        train_here(options | {"stop_at_step": 1})
    for step, split_masters, rounded in [
        (2, None, torch.Tensor.bfloat16),
        (3, None, torch.Tensor.bfloat16),
        (4, True, ties_away),
    ]:
        train_here(options | {"stop_at_step": step, "split_masters": split_masters})
        dump = load_dump(tmp_path, "end", step)
        masters, weights = (dump[kind]["student/third.weight"].flatten() for kind in ("masters", "weights"))
        assert not torch.equal(masters.bfloat16(), ties_away(masters))
        assert torch.equal(weights, rounded(masters))


def without_new_options(value):
    return {key: each for key, each in value.items() if key != "split_masters"}


def test_after_the_run_the_parameters_are_plain_again(tmp_path):
    class Keeps(Callback):
        def on_start(self, trainer):
            self.parameters = list(trainer.networks["student"].parameters())

    train_here(TOY | {"max_steps": 1, "output_dir": tmp_path}, keeps := Keeps())
    assert {type(each) for each in keeps.parameters} == {torch.nn.Parameter}
