"""The loop: its length, skipped steps, validation and logs."""

import json
import math
import re
import sys
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import launching
from cases import RunLog, assert_same_bits, train_here, train_on_ranks
from dstrainer import Callback, Loss, TrainConfig, Trainer, TrainingError, UserError
from dstrainer.checkpoint.locate import open_source
from dstrainer.distributed.host_group import HostGroup
from dstrainer.training.loss_sums import LossSums
from dstrainer.utils.devices import to_device
from probes import load_dump, probe
from toy_task import TOY, Toy

RUN = TOY | {"max_steps": 5, "optimizer.name": "adamw"}
SKIPPING = [
    (name, precision)
    for name in ("zero0", "zero1", "zero2_offload", "zero3", "zero3_offload")
    for precision in ("fp32", "bf16", "fp16")
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    cases = {
        f"poisoned-{name}-{precision}": RUN | {"deepspeed": name, "precision": precision, "task.poisoned": [3]}
        for name, precision in SKIPPING
    }
    cases["all-poisoned"] = RUN | {"task.poisoned": list(range(50)), "max_skipped_steps": 3}
    cases["plain"] = RUN
    for stage in (0, 2, 3):
        # The scale starts too high, and doubles again after every other step.
        fp16 = {"enabled": True, "initial_scale_power": 32, "loss_scale_window": 2, "hysteresis": 1}
        (folder / f"scale-{stage}.json").write_text(json.dumps({"fp16": fp16, "zero_optimization": {"stage": stage}}))
        cases[f"scale-{stage}"] = RUN | {"deepspeed": folder / f"scale-{stage}.json", "precision": "fp16"}
    cases["epochs"] = RUN | {"max_steps": None, "max_epochs": 2, "validation.every_epochs": 1, "log_every": 4}
    sharded = {"task": "toy_task.BornSharded", "deepspeed": "zero3_offload_all", "callbacks": [probe("Dump")]}
    cases["born-sharded"] = RUN | sharded
    cases["workers"] = RUN | {"loader_workers": 1}
    cases["compiled"] = RUN | {"compile": True, "compile_backend": "aot_eager", "deepspeed": "zero3"}
    noisy = RUN | {"task.dropout": 0.3, "deepspeed": "zero3"}
    cases |= {"unvalidated": noisy, "validated": noisy | {"validation.at_start": True, "validation.every": 2}}
    outcomes = train_on_ranks(2, [options | {"output_dir": folder / name} for name, options in cases.items()], folder)
    return {name: (outcome, RunLog(folder / name)) for name, outcome in zip(cases, outcomes, strict=True)}


@pytest.mark.parametrize(("name", "precision"), SKIPPING)
def test_a_non_finite_step_is_skipped_logged_and_counted(runs, name, precision):
    outcome, run = runs[f"poisoned-{name}-{precision}"]
    assert outcome == "finished"
    assert run.steps_with("loss") == [1, 2, 3, 4, 5]
    assert 0 < len(run.column("skipped")) == run.column("skipped_steps")[-1] == run.text.count("was skipped")
    assert run.column("loss") == pytest.approx(runs["poisoned-zero0-fp32"][1].column("loss"), rel=0.03)
    assert all(weight.isfinite().all() for weight in run.weights().values())
    assert open_source(run.folder).tensors["student/gain"].optimizer_step == 5


def test_a_skipped_step_leaves_no_trace_in_buffers(tmp_path):
    train_here(RUN | {"task.poisoned": [3], "task.batch_norm": True, "output_dir": tmp_path})
    run = RunLog(tmp_path)
    assert run.column("skipped") and run.weights()["norm.running_mean"].isfinite().all()
    assert run.weights()["norm.num_batches_tracked"] == 5 * 3


def test_a_batch_that_no_loss_scale_can_cure_leaves_the_scale_as_it_was(tmp_path):
    class SpoilTheThirdBatch(Callback):
        def on_start(self, trainer):
            def spoil(gradient):
                return gradient * math.nan if trainer._run.progress.position.samples_seen == 24 else gradient

            trainer.networks["student"].third.weight.register_hook(spoil)

    (tmp_path / "ds.json").write_text(
        json.dumps({"fp16": {"initial_scale_power": 8}, "zero_optimization": {"stage": 2}})
    )
    train_here(
        RUN | {"precision": "fp16", "deepspeed": tmp_path / "ds.json", "output_dir": tmp_path}, SpoilTheThirdBatch()
    )
    assert RunLog(tmp_path).column("skipped")[-1] == "the gradient is not finite"
    assert RunLog(tmp_path).column("loss_scale") == [256] * 5


def test_a_run_without_one_update_is_no_success(tmp_path):
    with pytest.raises(TrainingError, match="5 steps in a row"):
        train_here(RUN | {"task.poisoned": list(range(50)), "max_steps": None, "output_dir": tmp_path})


def test_batches_of_any_build_reach_the_device():
    @dataclass(frozen=True)
    class Clip:
        frames: torch.Tensor
        caption: str

    tensor = torch.zeros(1)
    batch = OrderedDict(clips=[Clip(tensor, "a")], pair=namedtuple("Pair", "a b")(tensor, 2))
    moved = to_device(batch, torch.device("meta"))
    assert moved["clips"][0].frames.is_meta and moved["pair"].a.is_meta and moved["clips"][0].caption == "a"
    assert batch["clips"][0].frames is tensor


def test_a_run_of_skipped_steps_stops_the_job(runs):
    outcome, run = runs["all-poisoned"]
    assert outcome.startswith("TrainingError: 3 steps in a row were skipped")
    assert len(run.records) == 3 and not (run.folder / "final").exists()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_finding_the_loss_scale_costs_no_data_and_bends_no_gradient(runs, stage):
    (outcome, run), (_, plain) = runs[f"scale-{stage}"], runs["plain"]
    assert outcome == "finished" and len(run.column("skipped")) > 10
    assert run.column("loss") == pytest.approx(plain.column("loss"), rel=0.005)
    assert run.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.005)


def test_epochs_end_with_a_short_step(runs):
    _, run = runs["epochs"]
    assert (run.steps_with("loss"), run.steps_with("val_loss")) == ([4, 8, 9], [5, 9])
    assert open_source(run.folder).run_state.samples_seen == 100


def test_loader_workers_and_compilation_change_nothing(runs):
    plain = runs["plain"][1].column("loss")
    assert runs["workers"][1].column("loss") == plain
    assert runs["compiled"][1].column("loss") == pytest.approx(plain, abs=1e-5)


def test_networks_can_be_built_straight_into_shards(runs):
    outcome, run = runs["born-sharded"]
    start, end = load_dump(run.folder, "start", 0)["masters"], load_dump(run.folder, "end", 5)["masters"]
    assert outcome == "finished" and start["student/third.weight"].all()
    assert not start["student/head.weight"].any() and end["student/head.weight"].all()


def test_validation_has_no_effect_on_training(runs):
    (_, validated), (_, unvalidated) = runs["validated"], runs["unvalidated"]
    assert (validated.steps_with("val_loss"), unvalidated.steps_with("val_loss")) == ([0, 2, 4, 5], [5])
    assert validated.column("loss") == unvalidated.column("loss")
    assert validated.column("val_loss")[-1:] == unvalidated.column("val_loss")
    assert_same_bits(validated.weights(), unvalidated.weights())


def test_metrics_and_tensorboard(runs):
    _, run = runs["validated"]
    timed = ["data_seconds", "step_seconds", "optimizer_seconds", "checkpoint_stall_seconds", "ema_seconds"]
    timed.append("optimizer_wait_seconds")
    step = run.records[1]
    assert step.keys() == {
        "step",
        "loss",
        "lr",
        "grad_norm",
        "peak_host_bytes",
        "samples_per_second",
        "skipped_steps",
        "absolute_error",
        *timed,
    }
    assert 0 < step["optimizer_seconds"] < step["step_seconds"] and step["peak_host_bytes"] > 10**8
    assert step["samples_per_second"] == pytest.approx(12 / step["step_seconds"]) and "samples/s" in run.text
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    for name in ("loss", "lr", "grad_norm", "val_loss", "absolute_error"):
        assert [event.step for event in events.Scalars(name)] == run.steps_with(name)
        assert [event.value for event in events.Scalars(name)] == pytest.approx(run.column(name))


def test_callbacks_see_the_options_in_force_and_the_callers_config_stays_as_given(tmp_path):
    class NoteConfig(Callback):
        def on_start(self, trainer):
            self.config = trainer.config
            trainer.config.max_steps = 2
            trainer.config.checkpoint.keep = 7

    noted = NoteConfig()
    given = TrainConfig(output_dir=str(tmp_path), max_steps=1, precision="fp32")
    trainer = Trainer(Toy(), given, [noted])
    trainer.fit()
    assert (noted.config.optimizer.lr, noted.config.global_batch_size, noted.config.max_grad_norm) == (2e-5, 8, 1.0)
    assert RunLog(tmp_path).column("lr") == [2e-5]
    assert open_source(tmp_path).run_state.config["checkpoint"]["keep"] == 7
    assert trainer.config is given and given.optimizer.lr is None


def test_a_step_gathers_once_before_its_passes_and_once_after_its_update(tmp_path, monkeypatch):
    events = []
    all_gather = HostGroup.all_gather
    monkeypatch.setattr(HostGroup, "all_gather", lambda *arguments: events.append("gather") or all_gather(*arguments))

    class Mark(Callback):
        def on_start(self, trainer):
            trainer.networks["student"].register_forward_pre_hook(lambda *_: events.append("forward"))

        def on_step_end(self, trainer, metrics):
            events.append(f"step {trainer.step}")

    train_here(TOY | {"output_dir": tmp_path, "max_steps": 2, "global_batch_size": 2, "micro_batch_size": 1}, Mark())
    assert events[events.index("step 1") + 1 : events.index("step 2")] == ["gather", "forward", "forward", "gather"]


def test_a_metric_cannot_take_the_trainers_names():
    with pytest.raises(UserError, match="logs 'step' itself"):
        LossSums().add(Loss(torch.zeros(()), {"step": 1.0}), 1.0)


def test_validation_can_be_capped(tmp_path):
    class CountValidated(Callback):
        def on_start(self, trainer):
            self.sizes = []
            trainer.networks["student"].register_forward_pre_hook(self.note)

        def note(self, module, inputs):
            self.sizes += [] if module.training else [len(inputs[0])]

    counter = CountValidated()
    train_here(RUN | {"validation.max_samples": 6, "output_dir": tmp_path}, counter)
    assert counter.sizes == [4, 2]


def test_the_guard_and_the_scaled_rate_reach_the_update(tmp_path):
    def first_moment_norm(folder):
        source = open_source(folder)
        trained = {key: info for key, info in source.tensors.items() if info.role == "trained"}
        moments = [source.read_moments(key, 0, info.numel)[0].decode()[0] for key, info in trained.items()]
        return float(torch.cat(moments).norm())

    options = RUN | {"max_steps": 1, "max_grad_norm": 0.01, "clip_guard.enabled": True}
    train_here(
        options | {"output_dir": tmp_path / "early", "optimizer.lr_scaling": "sqrt", "optimizer.lr_base_batch_size": 3}
    )
    train_here(options | {"output_dir": tmp_path / "late", "clip_guard.decay_steps": 0})
    assert first_moment_norm(tmp_path / "early") == pytest.approx(0.1 * 0.05, rel=1e-3)
    assert first_moment_norm(tmp_path / "late") == pytest.approx(0.1 * 0.001, rel=1e-3)
    assert RunLog(tmp_path / "early").column("lr") == [0.006]


def test_callback_state_that_cannot_be_stored_fails_before_the_first_step(tmp_path):
    class Hoarder(Callback):
        def state_dict(self):
            return {"tensor": torch.zeros(1)}

    with pytest.raises(UserError, match=r"Hoarder.state_dict\(\) must hold only JSON"):
        train_here(RUN | {"output_dir": tmp_path}, Hoarder())
    assert not RunLog(tmp_path).records


@pytest.mark.parametrize(
    ("groups", "message"),
    [([{"pattern": "thrid"}], "'thrid' matches no parameter"), ([{"pattern": "*", "frozen": True}], "Nothing is left")],
)
def test_mistaken_groups(tmp_path, groups, message):
    with pytest.raises(UserError, match=message):
        train_here(RUN | {"output_dir": tmp_path, "optimizer.groups": groups})


def test_wandb_keeps_its_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    options = RUN | {"output_dir": tmp_path, "wandb.project": "tests"}
    train_here(options | {"stop_at_step": 2})
    train_here(options)
    sys.modules["wandb"].teardown()
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert any(repr(RunLog(tmp_path).column("loss")[-1]).encode() in file.read_bytes() for file in files)


def test_the_manuals_task_learns(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "writing-a-task.md").read_text()
    task, command, script = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    (tmp_path / "sine.py").write_text(task)
    for arguments in (["sh", "-c", command], [sys.executable, "-c", script]):
        result = launching.run(arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stdout
    before, after = RunLog(tmp_path / "runs" / "sine").column("val_loss")
    assert after < before / 3
    assert all(map(math.isfinite, RunLog(tmp_path / "runs" / "sine-from-python").column("loss")))
