from types import SimpleNamespace

import pytest
import torch

from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer.callbacks.slow_ema_warning import EmaCost
from dstrainer.checkpoint.locate import open_source
from dstrainer.config import EmaConfig, TrainConfig
from layouts import layout
from probes import probe
from reference import of_network, toy_trajectory
from toy_task import TOY, Toy

STEPS = 6
RUN = TOY | {
    "max_steps": STEPS,
    "optimizer.name": "adamw",
    "ema.decay": 0.8,
    "checkpoint.every": 1,
    "checkpoint.keep": 0,
}
SETTINGS = {"plain": {"ema.warmup": False}, "warmup": {}, "every": {"ema.warmup": False, "ema.every": 3}}
LAYOUTS = ["zero0", "round_robin", "zero3", "sub_groups"]
PLACEMENTS = ["rank0", "sharded"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ema")
    lending = {"validation.every": 2, "validation.weights": "both", "callbacks": [probe("FailsWithEmaWeights")]}
    variants = {(name, "round_robin"): options for name, options in SETTINGS.items()}
    for name in LAYOUTS:
        variants["plain", name] = SETTINGS["plain"]
        variants["lent", name] = SETTINGS["plain"] | lending
    variants["lent-bf16", "zero3_offload"] = lending | {"precision": "bf16"}
    cases = [
        RUN | options | {"deepspeed": layout(name, folder), "ema.placement": placement}
        | {"output_dir": folder / variant / name / placement}
        for (variant, name), options in variants.items()
        for placement in PLACEMENTS
    ]  # fmt: skip
    train_all(3, cases, folder)
    return lambda *path: RunLog(folder.joinpath(*path))


def reference_average(run, decay_of_step, every=1):
    """Of the masters that the run itself went through."""
    initial = of_network(toy_trajectory(Toy(), 0).weights[0], "student")
    average = {name: weight.flatten() for name, weight in initial.items()}
    for step in range(every, run.checkpoints[-1] + 1, every):
        source, decay = open_source(run.checkpoint(step)), decay_of_step(step) ** every
        for name, value in average.items():
            average[name] = decay * value + (1 - decay) * source.read(f"student/{name}", 0, value.numel())
    return {name: value.view(initial[name].shape) for name, value in average.items()}


def assert_average(run, expected):
    exported = run.weights("final-ema")
    torch.testing.assert_close({name: exported[name] for name in expected}, expected, rtol=0, atol=1e-6)
    assert not torch.equal(exported["third.weight"], run.weights()["third.weight"])


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_average_equals_a_plain_one(runs, name, placement):
    run = runs("plain", name, placement)
    assert_average(run, reference_average(run, lambda step: 0.8))


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_warmup_and_every(runs, placement):
    run = runs("warmup", "round_robin", placement)
    assert_average(run, reference_average(run, lambda step: min(0.8, (1 + step) / (10 + step))))
    run = runs("every", "round_robin", placement)
    assert_average(run, reference_average(run, lambda step: 0.8, every=3))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_validation_with_the_average_leaves_training_as_it_was(runs, name, placement):
    lent, plain = runs("lent", name, placement), runs("plain", name, placement)
    assert lent.column("loss") == plain.column("loss")
    assert_same_bits(lent.weights(), plain.weights())
    assert lent.column("changed_after") == [0] * STEPS
    assert min(lent.column("changed_inside")) > 5
    assert lent.column("ema_val_loss") == pytest.approx(runs("lent", "zero0", "rank0").column("ema_val_loss"), abs=1e-5)
    assert lent.column("ema_val_loss")[-1] > lent.column("val_loss")[-1] == plain.column("val_loss")[-1]


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_sixteen_bit_weights_come_back_after_an_exception(runs, placement):
    run = runs("lent-bf16", "zero3_offload", placement)
    assert run.column("changed_after") == [0] * STEPS
    assert min(run.column("changed_inside")) > 0


def test_a_skipped_step_does_not_count(tmp_path):
    train_here(RUN | {"ema.warmup": False, "task.poisoned": [7], "output_dir": tmp_path})
    run = RunLog(tmp_path)
    assert run.column("skipped")
    assert_average(run, reference_average(run, lambda step: 0.8))


@pytest.mark.parametrize(
    ("ema_seconds", "waited", "warns"), [(0.09, 0.02, False), (0.11, 0.02, True), (0.5, 0.09, False), (0.5, 0.11, True)]
)
def test_a_slow_average_is_reported_once(caplog, ema_seconds, waited, warns):
    """The update blocks in the cases that wait for just its own time."""
    times = {"optimizer_seconds": 0.02, "optimizer_wait_seconds": waited, "step_seconds": 1.0}
    cost, trainer = EmaCost(), SimpleNamespace(config=TrainConfig(ema=EmaConfig(decay=0.9)))
    for _ in range(9):
        cost.on_step_end(trainer, times | {"ema_seconds": ema_seconds})
    assert [("--ema.every" in text and "sharded" in text) for text in caplog.messages] == [True] * warns
