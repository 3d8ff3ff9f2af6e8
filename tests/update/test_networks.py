"""Several trained networks, each with its own settings, in turns."""

import pytest
import torch

import layouts
from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import TrainingError, UserError
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from duel_task import DUEL, plain_duel

CASES = [
    *(("alternate", name) for name in layouts.ALL),
    *((rhythm, name) for rhythm in ("both", "together") for name in ("zero0", "zero2_offload", "zero3", "sub_groups")),
    ("together", "device_sub_groups"),
]
LEAN = {"precision": "bf16", "optimizer.name": "adamw8bit", "checkpoint.every": 1, "checkpoint.keep": 0}


def stored(run, step, *, ema=False):
    source = Checkpoint.open(run.checkpoint(step))
    keys = [key for key in source.tensors if source.has_ema_of(key) or not ema]
    return {key: source.read(key, 0, source.tensors[key].numel, ema=ema) for key in keys}


def state_of(run, step, network):
    source = Checkpoint.open(run.checkpoint(step))
    return {
        key: [
            source.read(key, 0, info.numel),
            source.read(key, 0, info.numel, ema=True),
            info.optimizer_step,
            [piece.tensors for piece in source.read_moments(key, 0, info.numel)],
        ]
        for key, info in source.tensors.items()
        if key.startswith(network)
    }


def assert_equals_the_plain_loop(run, rhythm):
    losses, weights, average = plain_duel(rhythm)
    assert run.column("loss") == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(stored(run, 7), weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(stored(run, 7, ema=True), average, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("networks")
    cases = [
        DUEL | {"task.rhythm": rhythm, "deepspeed": layouts.layout(name, folder), "output_dir": folder / rhythm / name}
        for rhythm, name in CASES
    ]
    cases += [DUEL | LEAN | {"deepspeed": name, "output_dir": folder / name} for name in layouts.PRESETS[2:]]
    cases.append(DUEL | {"deepspeed": "zero3_offload", "stop_at_step": 2, "output_dir": folder / "resumed"})
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize(("rhythm", "name"), CASES)
def test_turns_equal_a_plain_loop(runs, rhythm, name):
    assert_equals_the_plain_loop(RunLog(runs / rhythm / name), rhythm)


@pytest.mark.parametrize("name", layouts.PRESETS[2:])
def test_the_idle_network_keeps_its_weights_moments_and_average(runs, name):
    run = RunLog(runs / name)
    for step in range(1, 7):
        idle, busy = ("generator", "critic") if step % 3 else ("critic", "generator")
        assert_same_bits(state_of(run, step + 1, idle), state_of(run, step, idle))
        assert not torch.equal(*(stored(run, each)[f"{busy}/2.weight"] for each in (step, step + 1)))


def test_a_resume_on_another_world_size_continues_the_cycle(runs):
    train_here(DUEL | {"ema.placement": "sharded", "output_dir": runs / "resumed"})
    run = RunLog(runs / "resumed")
    assert_equals_the_plain_loop(run, "alternate")
    assert run.steps_with("loss/generator") == [1, 4, 7] and run.steps_with("grad_norm/critic") == [2, 3, 5, 6]
    assert run.column("lr/critic") == pytest.approx([0.01 * (1 - done / 7) for done in (1, 2, 4, 5)])
    assert Checkpoint.open(run.checkpoint(7)).run_state.ema["networks"]["generator"]["steps"] == 3


def test_validation_runs_under_each_setting(runs):
    record = RunLog(runs / "both" / "zero3").records[-1]
    assert record["val_loss"] == record["val_loss/1"] != record["val_loss/2"]


def test_networks_can_have_different_optimizers(tmp_path):
    train_here(DUEL | {"networks": {"critic": {"optimizer": "adamw8bit"}}, "max_steps": 2, "output_dir": tmp_path})
    tensors = Checkpoint.open(RunLog(tmp_path).checkpoint(2)).tensors
    assert [tensors[f"{name}/2.weight"].encoding for name in ("generator", "critic")] == ["fp32", "host8"]


def test_one_turn_that_keeps_failing_ends_the_run_though_the_other_learns(tmp_path):
    options = {"task.rhythm": "both", "task.poisoned": True, "max_skipped_steps": 2, "output_dir": tmp_path}
    with pytest.raises(TrainingError, match="2 steps in a row"):
        train_here(DUEL | options)
    assert RunLog(tmp_path).steps_with("loss/critic") == [1, 2, 3, 4]
    assert RunLog(tmp_path).checkpoints == [4]
    assert RunLog(tmp_path).column("skipped") == ["in the turn of generator, the loss is not finite"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"networks": {"features": {"lr": 1}}}, "--networks.features: the trained networks are generator, critic"),
        ({"networks": {"critic": {"lr": -1}}}, "--networks.critic.lr is -1"),
        ({"networks": {"critic": {"ema_decay": 1}}}, "--networks.critic.ema_decay is 1"),
        ({"networks": {"critic": {"rate": 1}}}, "rate"),
        ({"networks": {"critic": {"optimizer": "came"}}}, "came needs each weight's matrix shape"),
        ({"task.rhythm": "unknown"}, r"Duel.turns gave \[\['features'\]\]"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_here(DUEL | options | {"output_dir": tmp_path})
