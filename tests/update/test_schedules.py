"""Schedules, clipping and the order of samples."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrainer.config import ClipGuardConfig, ScheduleConfig
from dstrainer.data.order import assign_micro_batches, shuffled_index
from dstrainer.update.clipping import clip_factor
from dstrainer.update.lr_schedules import lr_ratio
from dstrainer.utils.batch_size import accumulation_steps


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("linear", {}),
        ("cosine", {}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("polynomial", {"power": 2.0, "lr_end": 0.0}),
        ("constant", {}),
    ],
)
def test_after_the_warmup_the_shapes_are_transformers(name, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    (shape,) = transformers.get_scheduler(name, optimizer, 4, 24, scheduler_specific_kwargs=theirs).lr_lambdas
    ours = [lr_ratio(ScheduleConfig(name=name, warmup_steps=4, min_ratio=0.2), step, 24) for step in range(24)]
    assert ours == pytest.approx([0.25, 0.5, 0.75, 1.0] + [0.2 + 0.8 * shape(step) for step in range(4, 24)])


@pytest.mark.parametrize(
    ("step", "norm", "clipped"),
    [(0, 4, 4), (0, 9, 5), (50, 9, 3), (100, 0.5, 0.5), (100, 4, 1), (100, 8, 1 / 8), (100, 500, 1 / 10)],
)
def test_the_guard(step, norm, clipped):
    assert norm * clip_factor(norm, 1.0, ClipGuardConfig(enabled=True, decay_steps=100), step) == pytest.approx(clipped)


@settings(derandomize=True, max_examples=200, database=None)
@given(st.integers(1, 40), st.integers(1, 7), st.integers(1, 6))
def test_dealing_gives_every_sample_once_and_every_rank_the_same_number_of_passes(samples, micro_batch, world_size):
    places, rounds = range(100, 100 + samples), accumulation_steps(samples, micro_batch, world_size)
    hands = [assign_micro_batches(places, micro_batch, rounds, rank, world_size) for rank in range(world_size)]
    assert all(len(hand) == rounds and all(0 < len(batch.places) <= micro_batch for batch in hand) for hand in hands)
    assert sorted(place for hand in hands for batch in hand if not batch.is_padding for place in batch.places) == [
        *places
    ]


def test_each_epoch_and_seed_has_a_permutation_of_its_own():
    orders = [
        [shuffled_index(30 * epoch + place, 30, seed) for place in range(30)]
        for epoch, seed in ((0, 0), (1, 0), (0, 1))
    ]
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert len({tuple(order) for order in orders}) == 3
