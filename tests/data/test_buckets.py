"""The order of data in buckets and mixtures, and samples that cannot be read."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bucket_task import BUCKETS
from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.data.bucket_order import BucketedOrder


def walk(order, sizes, samples):
    """The steps of a run that changes its batch size at each."""
    steps, seen, cursors = [], 0, []
    while seen < samples:
        indices, cursors = order.take(seen, cursors, sizes[len(steps) % len(sizes)])
        steps.append(indices)
        seen += len(indices)
    return steps


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_each_epoch_has_every_sample_once_and_each_step_one_bucket(labels, sizes):
    order = BucketedOrder(np.unique(labels, return_inverse=True)[1], [], 0)
    steps = walk(order, sizes, 2 * len(labels))
    taken = [index for step in steps for index in step]
    assert sorted(taken[: len(labels)]) == sorted(taken[len(labels) :]) == list(range(len(labels)))
    assert all(len({labels[index] for index in step}) == 1 for step in steps)
    assert order.steps_until(2 * len(labels), 0, [], sizes[0]) == len(walk(order, sizes[:1], 2 * len(labels)))


def test_data_sets_are_mixed_by_weight_and_each_is_gone_through_evenly():
    order = BucketedOrder(np.arange(37) % 3, [(30, 1.0), (4, 2.0), (3, 1.0)], 0)
    steps = walk(order, [4], 37 * 12)
    counts = Counter(index for step in steps for index in step)
    for indices, share in ((range(30), 0.25), (range(30, 34), 0.5), (range(34, 37), 0.25)):
        of_set = [counts[index] for index in indices]
        assert sum(of_set) == share * 37 * 12 and max(of_set) - min(of_set) <= 1
    assert order.steps_until(37 * 12, 0, [], 4) == len(steps)


def test_another_layout_takes_and_replaces_the_same_samples(tmp_path):
    options = BUCKETS | {"task.weighted": True, "task.broken": [14, 19], "max_epochs": 2, "max_unreadable": 0.1}
    train_here(options | {"output_dir": tmp_path / "whole", "loader_workers": 1})
    train_all(3, [options | {"deepspeed": "zero3", "stop_at_step": 4, "output_dir": tmp_path / "broken"}], tmp_path)
    train_here(options | {"micro_batch_size": 3, "output_dir": tmp_path / "broken"})
    whole, broken = RunLog(tmp_path / "whole"), RunLog(tmp_path / "broken")
    for name in ("seen", "unreadable_samples", "val_seen"):
        assert broken.column(name) == pytest.approx(whole.column(name))
    assert whole.column("unreadable_samples")[-1] == 2
    assert whole.column("val_seen") == pytest.approx([(2**20 - 1 - 2**14 - 2**19) / 18])
    assert broken.text.count("Replaced by another sample: row 14 is torn.") == 1


def test_a_bucket_smaller_than_the_batch_is_trained_on_in_the_first_epoch(tmp_path):
    train_here(BUCKETS | {"output_dir": tmp_path})
    assert {2**19, (2**11 + 2**12) / 2} <= set(RunLog(tmp_path).column("seen"))
    assert RunLog(tmp_path).steps_with("loss")[-1] == 7 and "7 over 20 samples" in RunLog(tmp_path).text


def test_the_run_stops_past_the_stated_share(tmp_path):
    with pytest.raises(UserError, match=r"2 of 20 samples cannot be used.*--max_unreadable 0.05.*row \d is torn"):
        train_here(BUCKETS | {"task.broken": [1, 2], "output_dir": tmp_path})
