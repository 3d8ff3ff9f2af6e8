"""The parts of the loop that need no engine and no process group."""

from itertools import islice

import pytest

from dstrainer.checkpoint.run_state import RunState
from dstrainer.config import CheckpointConfig, TrainConfig, ValidationConfig
from dstrainer.data.loader import BatchMaker
from dstrainer.training.checkpointing.retention_policy import RetentionPolicy
from dstrainer.training.data_position import DataPosition
from dstrainer.training.progress import Progress
from dstrainer.training.step_metrics import RankReport, TurnResult, largest_costs, learning_metrics, total_tokens
from dstrainer.training.validation import Validator


def make_progress(samples=10, **options):
    config = TrainConfig(global_batch_size=4, micro_batch_size=1, **options)
    return Progress(config, DataPosition(BatchMaker(None, range(samples), seed=0, training=True), config))


def take_step(progress):
    progress.step += 1
    return progress.position.advance()


@pytest.mark.parametrize(
    ("options", "batch_sizes"),
    [
        ({}, [4, 4, 2]),
        ({"max_epochs": 2}, [4] * 5),
        ({"max_steps": 4}, [4] * 4),
        ({"max_steps": 9, "max_epochs": 1}, [4, 4, 2]),
    ],
)
def test_a_run_ends_at_its_first_limit_and_knows_so_from_the_start(options, batch_sizes):
    progress = make_progress(**options)
    taken = []
    while progress.has_steps_left:
        assert progress.total_steps == len(batch_sizes)
        taken.append(take_step(progress))
    assert taken == batch_sizes and progress.is_finished


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_the_ranks_take_each_remaining_sample_once_in_equally_many_micro_batches(world_size):
    position = make_progress().position
    position.advance()
    of_ranks = [list(position.micro_batches(rank, world_size)) for rank in range(world_size)]
    assert len({len(plans) for plans in of_ranks}) == 1
    places = [place for plans in of_ranks for plan in plans if not plan.is_padding for place in plan.places]
    assert sorted(places) == list(range(4, 10)) and position.samples_seen == 4


def test_counters_come_back_from_json_and_unknown_entries_are_passed_over():
    saved = make_progress(max_steps=9)
    take_step(saved)
    saved.tokens_seen = 70
    saved.skipped_steps = 3
    saved.dropped_batches = 2
    saved.validated_step = 1
    saved.position.unreadable = [7]
    restored = make_progress(max_steps=9)
    restored.restore(1, RunState.from_json(saved.written_into(RunState()).to_json() | {"of_a_later_release": 1}))
    assert restored == saved
    assert [plan.places[0] for plan in islice(restored.position.micro_batches(0, 1), 2)] == [4, 5]


def test_a_checkpoint_without_counters_is_taken_to_have_had_full_batches():
    progress = make_progress(max_steps=9)
    progress.restore(3, RunState())
    assert (progress.position.samples_seen, progress.tokens_seen) == (12, None)


@pytest.mark.parametrize(("options", "due"), [({}, [7]), ({"every": 3}, [3, 6, 7]), ({"every_epochs": 1}, [3, 5, 7])])
def test_validation_is_due_by_step_by_epoch_and_at_the_end(options, due):
    progress = make_progress(max_steps=7)
    validator = Validator(ValidationConfig(**options), progress, has_data=True)
    found = []
    while progress.has_steps_left:
        take_step(progress)
        validator.note_step()
        if validator.is_due:
            found.append(progress.step)
    assert found == due


@pytest.mark.parametrize(("max_samples", "kept"), [(None, [2]), (5, [2, 4])])
def test_the_best_checkpoint_is_compared_only_with_losses_of_the_same_samples(max_samples, kept):
    options = CheckpointConfig(keep_best=True)
    earlier = RetentionPolicy(TrainConfig(checkpoint=options), range(9), [])
    for step, loss in enumerate([0.1, 3.0, 2.0, 2.5]):
        earlier.note_validation_loss(step, loss)
    config = TrainConfig(checkpoint=options, validation=ValidationConfig(max_samples=max_samples))
    resumed = RetentionPolicy(config, range(9), [3, 2])
    resumed.load_state_dict(earlier.state_dict())
    resumed.note_validation_loss(4, 2.2)
    assert resumed.retention().steps == kept


def test_a_steps_metrics_weigh_ranks_by_their_counts_and_join_the_turns():
    def report(totals, seconds, tokens):
        generator = TurnResult(totals, {"lr": 0.1, "grad_norm": 3.0}, "generator")
        critic = TurnResult({"loss": (1.0, 1.0)}, {"lr": 0.2, "grad_norm": 4.0}, "critic")
        return RankReport([generator, critic], {"step_seconds": seconds}, tokens)

    reports = [report({"loss": (6.0, 3.0)}, 1.0, [5, 6]), report({"loss": (6.0, 1.0)}, 2.0, []), report({}, 0.5, [1])]
    expected = {"loss": 4.0, "lr": 0.1, "grad_norm": 5.0, "loss/generator": 3.0, "loss/critic": 1.0}
    assert learning_metrics(reports) == expected
    assert (largest_costs(reports), total_tokens(reports)) == ({"step_seconds": 2.0}, 12)
