"""The update on plain tensors, without DeepSpeed, against torch's AdamW."""

import contextlib
import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from dstrainer.config import EmaConfig, NetworkConfig, OptimizerConfig, TrainConfig
from dstrainer.config.resolved import ResolvedConfig, ResolvedOptimizerConfig, resolve_as
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.values import InMemory
from dstrainer.update.gradients import ReducedGradients
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.options import UpdateOptions
from dstrainer.update.param_groups import GroupSettings
from dstrainer.update.updater import Updater, UpdateRequest

SIZES = {"first/weight": 5, "first/bias": 3, "second/weight": 4}
ADAM = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
LOSS_SCALE = 8.0
ALONE = SimpleNamespace(all_gather=lambda value: [value], sharing_errors=nullcontext)


class PlainTensors:
    """A gradient source that hands over one fragment at a time, as ZeRO-3 does its sub-groups."""

    def __init__(self):
        torch.manual_seed(0)
        masters = {key: torch.randn(size) for key, size in SIZES.items()}
        self.trained = [Fragment(key, 0, InMemory(master), master.bfloat16()) for key, master in masters.items()]
        self.gradients = {}

    def step(self, apply, lr):
        whole = [(fragment, LOSS_SCALE * self.gradients[fragment.key]) for fragment in self.trained]
        norm = float(torch.cat([gradient for _, gradient in whole]).norm())
        if math.isfinite(norm):
            for part in whole:
                apply(ReducedGradients([part], whole, norm, LOSS_SCALE))
        return math.isfinite(norm)

    def gradient_buffer_lent(self):
        return contextlib.nullcontext()

    def publish_weights(self):
        pass

    def masters(self):
        return {fragment.key: fragment.master.tensor.clone() for fragment in self.trained}


def make_updater(source, **options):
    optimizer = resolve_as(ResolvedOptimizerConfig, OptimizerConfig(name="adamw"), **ADAM)
    config = resolve_as(ResolvedConfig, TrainConfig(**options), optimizer=optimizer, max_grad_norm=1.0)
    tensors = {key: TensorInfo((size,), torch.float32, "trained") for key, size in SIZES.items()}
    return Updater(
        config,
        source,
        tensors,
        dict.fromkeys(SIZES, GroupSettings()),
        ALONE,
        UpdateOptions(offloaded=True, streams=True),
    )


def take_step(updater, source, keys=SIZES):
    source.gradients = {key: torch.randn(size) for key, size in SIZES.items()}
    return updater.update(UpdateRequest(keys, Rates(ADAM["lr"]), steps_done=0))


@pytest.mark.parametrize(
    ("networks", "clipped_together"),
    [
        ({}, [(list(SIZES), 1.0)]),
        (
            {"second": NetworkConfig(max_grad_norm=0.2)},
            [(["first/weight", "first/bias"], 1.0), (["second/weight"], 0.2)],
        ),
    ],
)
def test_it_unscales_clips_and_updates_as_torch_does(networks, clipped_together):
    source = PlainTensors()
    updater = make_updater(source, networks=networks)
    reference = {key: torch.nn.Parameter(master) for key, master in source.masters().items()}
    adamw = torch.optim.AdamW(reference.values(), **ADAM)
    for _ in range(3):
        result = take_step(updater, source)
        for key, parameter in reference.items():
            parameter.grad = source.gradients[key].clone()
        assert result.grad_norm == pytest.approx(float(torch.cat(list(source.gradients.values())).norm()))
        for keys, threshold in clipped_together:
            torch.nn.utils.clip_grad_norm_([reference[key] for key in keys], threshold)
        adamw.step()
    torch.testing.assert_close(source.masters(), reference)
    assert all(torch.equal(fragment.weight, fragment.master.tensor.bfloat16()) for fragment in source.trained)


def test_only_the_requested_parameters_move_and_count_a_step():
    source = PlainTensors()
    updater = make_updater(source)
    before = source.masters()
    take_step(updater, source, keys={"second/weight"})
    assert [key for key, master in source.masters().items() if not torch.equal(master, before[key])] == [
        "second/weight"
    ]
    assert updater.optimizers.steps == {"first/weight": 0, "first/bias": 0, "second/weight": 1}


def test_a_gradient_that_is_not_finite_counts_no_step():
    source = PlainTensors()
    updater = make_updater(source)
    source.gradients = {key: torch.full((size,), math.nan) for key, size in SIZES.items()}
    result = updater.update(UpdateRequest(SIZES, Rates(0.1), steps_done=0))
    assert (result.applied, result.grad_norm, result.norms) == (False, math.inf, {})
    assert set(updater.optimizers.steps.values()) == {0}


def test_an_update_and_an_ema_swap_wait_once_for_whoever_reads_the_state():
    source = PlainTensors()
    updater = make_updater(source, ema=EmaConfig(decay=0.5, placement="sharded"))
    updater.ema.reset()
    initial = source.masters()
    seen = []
    updater.barrier.hold(lambda: seen.append(source.masters()))
    take_step(updater, source)
    take_step(updater, source)
    torch.testing.assert_close(seen, [initial], rtol=0, atol=0)

    weight = source.trained[0].weight
    trained = weight.clone()
    updater.barrier.hold(lambda: seen.append(weight.clone()))
    with updater.ema_weights():
        assert torch.equal(seen[1], trained)
        assert torch.equal(weight, initial["first/weight"].bfloat16())
    assert torch.equal(weight, trained)
