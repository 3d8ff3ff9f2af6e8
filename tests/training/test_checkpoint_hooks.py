"""Callbacks hear of every save and load, on all ranks alike, and their errors cost no checkpoint."""

import json
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from cases import RunLog, assert_same_bits, callback, train_here, train_on_ranks
from dstrainer import Callback, TrainingError
from dstrainer.errors import DamagedCheckpointError
from dstrainer.training.checkpointing import checkpointer, hooks
from forking import run_forked_ranks
from launching import SUPPORT
from probes import gathered_weights, probe
from toy_task import TOY

RUN = TOY | {"max_steps": 7, "checkpoint.every": 2, "checkpoint.keep": 1, "deepspeed": "zero3"}


@dataclass
class Listener(Callback):
    """Writes what it hears to a file for each rank. Each hook that has a trainer makes a collective call."""

    file: str

    def _note(self, hook, path, **facts):
        assert threading.current_thread() is threading.main_thread()
        event = {"hook": hook, "path": str(path), "is_whole": Path(path, "index.json").exists(), **facts}
        with Path(f"{self.file}.{torch.distributed.get_rank()}").open("a") as file:
            file.write(json.dumps(event) + "\n")

    def on_save_start(self, trainer, path, step):
        self._note("save_start", path, step=step, at=trainer.all_gather(trainer.step))

    def on_save_end(self, trainer, path, step):
        self._note("save_end", path, step=step, at=trainer.all_gather(trainer.step))

    def on_load_start(self, path):
        self._note("load_start", path)

    def on_load_end(self, trainer, path):
        trainer.log({"gain": gathered_weights(trainer)["student/gain"].item()})
        self._note("load_end", path, step=trainer.step, at=trainer.all_gather(trainer.step))


@dataclass
class Failing(Callback):
    """Fails on the last rank, in one hook."""

    hook: str
    step: int

    def on_save_start(self, trainer, path, step):
        self._fail("on_save_start", trainer, step)

    def on_save_end(self, trainer, path, step):
        self._fail("on_save_end", trainer, step)

    def _fail(self, hook, trainer, step):
        if (hook, step) == (self.hook, self.step) and trainer.rank == torch.distributed.get_world_size() - 1:
            raise TrainingError("the bucket is gone")


class LeavesACollective(Callback):
    def on_save_start(self, trainer, path, step):
        hooks._PEERS_TIMEOUT_SECONDS = 0.1
        checkpointer._AFTER_ERROR_TIMEOUT_SECONDS = 0.1
        if step == 4 and trainer.rank == 1:
            raise ZeroDivisionError("before the collective")
        trainer.all_gather(None)


def heard(folder, name, rank=0):
    return [json.loads(line) for line in (folder / f"{name}.{rank}").read_text().splitlines()]


def cases_in(folder):
    def case(name, *callbacks, **options):
        listener = callback("test_checkpoint_hooks.Listener", file=str(folder / f"{name}.heard"))
        return name, RUN | {"output_dir": folder / name, "callbacks": [listener, *callbacks]} | options

    def failing(hook, step):
        return callback("test_checkpoint_hooks.Failing", hook=hook, step=step)

    requests = probe("At", step=3, action="request_save"), probe("At", step=5, action="request_stop")
    return dict(
        [
            case("stopped", probe("SlowDisk"), *requests),
            case("resumed", output_dir=folder / "stopped"),
            case("initialized", init_from=folder / "stopped", max_steps=1),
            case("synchronous", max_steps=3, **{"checkpoint.asynchronous": False}),
            case("error", task="test_endings.Ailing", **{"task.ailment": "validation", "validation.every": 3}),
            case("full-disk", probe("FullDisk", step=4)),
            case("start-fails", failing("on_save_start", 4)),
            case("end-fails", probe("SlowDisk"), failing("on_save_end", 2)),
            case("last-fails", failing("on_save_end", 7)),
        ]
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder, and each case's outcome on the two ranks."""
    folder = tmp_path_factory.mktemp("hooks")
    cases = cases_in(folder)
    # Not `train_on_ranks`, since the ranks' messages differ where a hook fails on one.
    (folder / "cases.json").write_text(json.dumps(list(cases.values()), default=str))
    run_forked_ranks(2, [SUPPORT / "cases.py", folder / "cases.json"], folder, timeout=200)
    of_ranks = [json.loads((folder / f"cases.{rank}").read_text()) for rank in range(2)]
    return folder, dict(zip(cases, zip(*of_ranks, strict=True), strict=True))


@pytest.mark.parametrize(
    ("name", "started", "ended"),
    [
        ("stopped", [2, 3, 4, 5], [2, 3, 4, 5]),
        ("resumed", [6, 7], [6, 7]),
        ("synchronous", [2, 3], [2, 3]),
        ("error", [2, 3], [2, 3]),
        ("full-disk", [2, 4], [2]),
    ],
)
def test_each_save_is_announced_before_it_exists_and_once_it_is_whole(runs, name, started, ended):
    folder, _ = runs
    events = heard(folder, f"{name}.heard")
    assert events == heard(folder, f"{name}.heard", rank=1)
    saves = [event for event in events if event["hook"].startswith("save")]
    expected = [("save_start", step, False) for step in started] + [("save_end", step, True) for step in ended]
    expected.sort(key=lambda event: event[1])
    assert [(event["hook"], event["step"], event["is_whole"]) for event in saves] == expected
    run = RunLog(folder / name.replace("resumed", "stopped"))
    for event in saves:
        assert event["path"] == str(run.checkpoint(event["step"]))
        assert event["at"][0] == event["at"][1]


def test_the_end_of_a_save_is_heard_later_unless_it_is_synchronous(runs):
    folder, _ = runs
    assert heard(folder, "stopped.heard")[1]["at"] == [3, 3]
    assert heard(folder, "synchronous.heard")[1]["at"] == [2, 2]


@pytest.mark.parametrize(("name", "loaded", "step"), [("resumed", 5, 5), ("initialized", 7, 0)])
def test_a_resume_and_init_from_are_announced(runs, name, loaded, step):
    folder, _ = runs
    path = str(RunLog(folder / "stopped").checkpoint(loaded))
    for rank in range(2):
        start, end, *rest = heard(folder, f"{name}.heard", rank)
        assert (start["hook"], start["path"]) == ("load_start", path)
        assert (end["hook"], end["path"], end["step"]) == ("load_end", path, step)
        assert {event["hook"] for event in rest} == {"save_start", "save_end"}


def test_the_weights_are_in_place_at_the_end_of_a_load(runs):
    folder, _ = runs
    gain = RunLog(folder / "stopped").weights()["gain"].item()
    assert RunLog(folder / "initialized").column("gain") == [gain] != [1.0]


@pytest.mark.parametrize(("name", "hook"), [("start-fails", "on_save_start"), ("end-fails", "on_save_end")])
def test_a_hook_that_fails_on_one_rank_ends_the_run_with_every_step_saved(runs, name, hook):
    folder, outcomes = runs
    run = RunLog(folder / name)
    assert f"Failing.{hook} failed on rank 1" in outcomes[name][0]
    assert outcomes[name][1] == "TrainingError: the bucket is gone"
    last = run.steps_with("loss")[-1]
    assert last in (3, 4) and run.checkpoints == [2, last]
    assert heard(folder, f"{name}.heard")[-1]["hook"] == "save_end"


def test_a_hook_that_fails_at_the_last_save_leaves_the_final_model(runs):
    folder, outcomes = runs
    assert all("the bucket is gone" in outcome for outcome in outcomes["last-fails"])
    unbroken = RunLog(folder / "stopped").weights()
    assert_same_bits(RunLog(folder / "last-fails").weights(), unbroken)


def test_a_hook_that_fails_while_the_others_wait_for_it_ends_the_job(tmp_path):
    case = RUN | {"output_dir": tmp_path / "run", "callbacks": [callback("test_checkpoint_hooks.LeavesACollective")]}
    # The ranks' exit statuses. One that had to be killed has None.
    with pytest.raises(AssertionError, match=r"(?s)^\[1, 1\].*ZeroDivisionError: before the collective"):
        train_on_ranks(2, [case], tmp_path)
    assert RunLog(tmp_path / "run").checkpoints == [2]


def test_a_fall_back_announces_each_try_and_ends_with_the_one_that_loaded(runs, tmp_path):
    run = RunLog(shutil.copytree(runs[0] / "start-fails", tmp_path / "run"))
    shard = run.checkpoint(4) / "master-00000.safetensors"
    content = bytearray(shard.read_bytes())
    content[-1] ^= 1
    shard.write_bytes(content)
    train_here(RUN | {"output_dir": run.folder, "stop_at_step": 5}, Listener(str(tmp_path / "heard")))
    loads = [(event["hook"], event["path"]) for event in heard(tmp_path, "heard") if "load" in event["hook"]]
    damaged, whole = str(run.checkpoint(4)), str(run.checkpoint(2))
    assert loads == [("load_start", damaged), ("load_start", whole), ("load_end", whole)]


def test_a_load_hooks_error_is_not_taken_for_damage(runs, tmp_path):
    class Refusing(Callback):
        def on_load_start(self, path):
            if path.name.endswith("4"):
                raise DamagedCheckpointError("not from our bucket")

    run = RunLog(shutil.copytree(runs[0] / "start-fails", tmp_path / "run"))
    with pytest.raises(DamagedCheckpointError, match="not from our bucket"):
        train_here(RUN | {"output_dir": run.folder}, Refusing())
    assert run.checkpoints == [2, 4]


def test_an_object_with_only_the_earlier_hooks_saves_and_resumes(tmp_path):
    class Plain:
        steps = 0

        def on_start(self, trainer): ...

        def on_log(self, trainer, record): ...

        def on_end(self, trainer): ...

        def on_step_end(self, trainer, metrics):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    options = RUN | {"output_dir": tmp_path, "max_steps": 3}
    assert train_here(options | {"stop_at_step": 2}, Plain()) == "stopped"
    assert train_here(options, plain := Plain()) == "finished"
    assert plain.steps == 3
