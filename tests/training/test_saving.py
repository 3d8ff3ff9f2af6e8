"""When checkpoints are written and removed, and what a failing save leaves."""

import json
import os

import pytest
from safetensors import safe_open

from cases import RunLog, assert_same_bits, train_here, train_on_ranks
from dstrainer import Callback, UserError
from dstrainer.checkpoint.locate import open_source
from probes import probe
from toy_task import TOY

RUN = TOY | {"max_steps": 6, "checkpoint.every": 2, "checkpoint.keep": 0}
SLOWED = RUN | {
    "task.batch_norm": True,
    "checkpoint.every": 1,
    "max_steps": 3,
    "ema.decay": 0.9,
    "validation.every": 1,
    "validation.weights": "ema",
    "callbacks": [probe("SlowDisk")],
}
CASES = {
    **{
        f"{mode}-{name}": SLOWED | {"deepspeed": name, "checkpoint.asynchronous": mode == "async"}
        for mode in ("async", "sync")
        for name in ("zero2_offload", "zero3")
    },
    "full-disk": RUN | {"callbacks": [probe("FullDisk", step=4)], "checkpoint.keep": 1, "max_steps": 400},
    "full-disk-at-the-end": RUN | {"callbacks": [probe("FullDisk", step=6)]},
    "frozen": RUN | {"deepspeed": "zero3_offload", "checkpoint.keep": 2},
    "frozen-changes": RUN | {"deepspeed": "zero3_offload", "callbacks": [probe("At", step=3, action="mutate")]},
    "save-file": RUN | {"checkpoint.every": 0, "callbacks": [probe("At", step=3, action="SAVE")]},
    "save-request": RUN | {"checkpoint.every": 0, "callbacks": [probe("At", step=3, action="request_save")]},
    **{
        f"stop-{action}": RUN | {"callbacks": [probe("At", step=3, action=action)]}
        for action in ("SIGTERM", "SIGINT", "SIGUSR1", "STOP", "request_stop")
    },
    "stop-in-time": RUN | {"max_minutes": 1e-4},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saving")
    outcomes = train_on_ranks(2, [options | {"output_dir": folder / name} for name, options in CASES.items()], folder)
    return {name: (outcome, RunLog(folder / name)) for name, outcome in zip(CASES, outcomes, strict=True)}


@pytest.mark.parametrize("name", ["zero2_offload", "zero3"])
def test_an_asynchronous_checkpoint_equals_a_synchronous_one(runs, name):
    (_, background), (_, blocking) = runs[f"async-{name}"], runs[f"sync-{name}"]
    assert min(background.column("checkpoint_stall_seconds")[1:]) > 0.1, "the writer must have been in the way"
    for step in (1, 2, 3):
        files = sorted(blocking.checkpoint(step).glob("*.safetensors"))
        assert {"buffers-00001.safetensors", "ema-00000.safetensors"} <= {file.name for file in files}
        for file in files:
            assert (background.checkpoint(step) / file.name).read_bytes() == file.read_bytes(), file


@pytest.mark.parametrize(("name", "left"), [("full-disk", [2]), ("full-disk-at-the-end", [2, 4])])
def test_a_failed_save_ends_the_run_on_all_ranks_and_keeps_what_there_was(runs, name, left):
    outcome, run = runs[name]
    assert outcome.startswith("TrainingError") and "rank 1" in outcome and "No space left" in outcome
    assert len(run.column("loss")) <= 6
    assert sorted(path.name for path in (run.folder / "checkpoints").iterdir()) == [
        run.checkpoint(s).name for s in left
    ]
    open_source(run.folder).verify()
    assert not (run.folder / "final").exists()


def test_frozen_weights_are_stored_once_and_every_checkpoint_is_complete(runs):
    _, run = runs["frozen"]
    assert run.checkpoints == [4, 6]
    for rank in (0, 1):
        name = f"frozen-0000{rank}.safetensors"
        assert (run.checkpoint(4) / name).samefile(run.checkpoint(6) / name)
    open_source(run.folder).verify()


def test_frozen_weights_that_change_are_stored_again(runs):
    _, run = runs["frozen-changes"]
    first, second, third = (run.checkpoint(step) / "frozen-00001.safetensors" for step in (2, 4, 6))
    assert first.read_bytes() != second.read_bytes()
    assert second.samefile(third)


@pytest.mark.parametrize("name", ["save-file", "save-request"])
def test_saving_on_request_goes_on(runs, name):
    outcome, run = runs[name]
    assert (outcome, run.checkpoints) == ("finished", [3, 6])
    assert not (run.folder / "SAVE").exists()


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("stop-")])
def test_one_ranks_reason_to_stop_saves_and_ends_all(runs, name):
    outcome, run = runs[name]
    step = 1 if name == "stop-in-time" else 3
    assert (outcome, run.checkpoints[-1], run.steps_with("loss")[-1]) == ("preempted", step, step)
    assert not (run.folder / "final").exists() and not (run.folder / "STOP").exists()


def test_files_are_plain_safetensors_and_json(runs):
    _, run = runs["async-zero2_offload"]
    json.loads((run.checkpoint(3) / "index.json").read_text())
    dtypes = set()
    for file in run.checkpoint(3).glob("optimizer-*"):
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            dtypes |= {opened.get_slice(name).get_dtype() for name in names if "third.weight:exp_avg_codes" in name}
    assert dtypes == {"I8"}
    assert {file.suffix for file in run.checkpoint(3).rglob("*")} == {".safetensors", ".json"}


def test_keep_the_newest_every_nth_and_the_best(tmp_path):
    # The rate is so high that the validation loss is at its lowest early on.
    options = RUN | {"max_steps": 13, "checkpoint.keep": 2, "checkpoint.keep_every": 5, "checkpoint.keep_best": True}
    options |= {"validation.every": 1, "output_dir": tmp_path, "optimizer.lr": 0.01}
    train_here(options | {"stop_at_step": 3})
    train_here(options | {"optimizer.lr": 3.0})
    run = RunLog(tmp_path)
    losses = run.column("val_loss")
    best = 1 + losses.index(min(losses))
    assert best <= 3
    assert run.checkpoints == [best, 5, 10, 12, 13]


def test_the_best_of_another_folder_is_no_bar(tmp_path):
    options = RUN | {"checkpoint.keep": 1, "checkpoint.keep_best": True, "validation.every": 1}
    train_here(options | {"output_dir": tmp_path / "first", "stop_at_step": 2})
    train_here(options | {"output_dir": tmp_path / "second", "resume": tmp_path / "first", "optimizer.lr": 3.0})
    run = RunLog(tmp_path / "second")
    losses = run.column("val_loss")
    assert min(losses) > min(RunLog(tmp_path / "first").column("val_loss"))
    best = 3 + losses.index(min(losses))
    assert run.checkpoints == sorted({best, 6})
    assert open_source(run.folder).run_state.callbacks["dstrainer.CheckpointPolicy"]["best_step"] == best


def test_preemption_puts_validation_off_until_the_resume(tmp_path):
    options, run = RUN | {"output_dir": tmp_path, "validation.every": 3}, RunLog(tmp_path)
    assert train_here(options | {"callbacks": [probe("At", step=3, action="SIGTERM")]}) == "preempted"
    assert run.steps_with("val_loss") == []
    train_here(options)
    assert run.steps_with("val_loss") == [3, 6]


def test_saving_by_the_clock(tmp_path):
    options = RUN | {"checkpoint.every": 0, "max_steps": 3, "callbacks": [probe("Pause", seconds=0.07)]}
    train_here(options | {"checkpoint.every_minutes": 0.001, "output_dir": tmp_path / "often"})
    train_here(options | {"checkpoint.every_minutes": 60.0, "output_dir": tmp_path / "seldom"})
    assert (RunLog(tmp_path / "often").checkpoints, RunLog(tmp_path / "seldom").checkpoints) == ([1, 2, 3], [3])


def test_disabled_checkpoints_write_no_weights(tmp_path):
    assert train_here(RUN | {"checkpoint.enabled": False, "ema.decay": 0.9, "output_dir": tmp_path}) == "finished"
    names = {path.name for path in tmp_path.iterdir()} - {".lock"}
    assert names == {"config.yaml", "ds_config.json", "train.log", "metrics.jsonl", "tensorboard"}


def test_damage_does_not_travel_along_the_links(tmp_path):
    run = RunLog(tmp_path)

    class Rot(Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 3:
                with (run.checkpoint(2) / "frozen-00000.safetensors").open("r+b") as file:
                    file.seek(-9, os.SEEK_END)
                    file.write(b"rot")

    train_here(RUN | {"output_dir": tmp_path, "checkpoint.asynchronous": False}, Rot())
    assert "Writing the frozen weights again" in run.text
    open_source(run.checkpoint(4)).verify()


def test_a_second_job_on_the_folder_is_refused(tmp_path):
    options = RUN | {"output_dir": tmp_path}

    class Intruder(Callback):
        def on_step_end(self, trainer, metrics):
            if trainer.step == 3:
                with pytest.raises(UserError, match="Another job is running"):
                    train_here(options)
                trainer.log({"refused": 1})

    train_here(options, Intruder())
    assert RunLog(tmp_path).column("refused") == [1]
    assert RunLog(tmp_path).steps_with("loss") == [1, 2, 3, 4, 5, 6]


def test_a_finished_run_is_left_as_it_is(tmp_path):
    options, run = RUN | {"output_dir": tmp_path}, RunLog(tmp_path)
    train_here(options)
    records, weights = run.records, run.weights()
    assert train_here(options) == "finished"
    assert run.records == records
    assert_same_bits(run.weights(), weights)
