"""Which samples each step and each validation takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dstrainer.data.order import MicroBatch, assign_micro_batches, assign_to_ranks, cut
from dstrainer.training.state import Run
from dstrainer.utils.batch_size import accumulation_steps


def training_plans(run: Run) -> Iterator[MicroBatch]:
    """This rank's micro-batches from where the run stands, `accumulation` of them for each step."""
    settings, world = run.settings, run.world
    start, cursors = run.progress.samples_seen, run.progress.cursors
    while not run.sample_limit or start < run.sample_limit:
        places, indices, cursors = _step(run, start, cursors)
        for plan in assign_micro_batches(
            places, settings.micro_batch_size, settings.accumulation, world.rank, world.size
        ):
            yield replace(plan, indices=indices and [indices[place - start] for place in plan.places])
        start = places.stop


def advance(run: Run) -> int:
    """Move the run's place in the data past one step's samples, and say how many they were."""
    places, _, run.progress.cursors = _step(run, run.progress.samples_seen, run.progress.cursors)
    run.progress.samples_seen = places.stop
    return len(places)


def validation_plans(run: Run) -> list[MicroBatch]:
    assert run.val_data is not None
    places, order = range(len(run.val_data.samples))[: run.config.validation.max_samples], run.val_data.order
    groups = [members[members < len(places)].tolist() for members in order.members] if order else [places]
    pieces = [piece for group in groups for piece in cut(group, run.settings.micro_batch_size)]
    return assign_to_ranks(pieces, accumulation_steps(len(pieces), 1, run.world.size), run.world.rank, run.world.size)


def _step(run: Run, start: int, cursors: Sequence[int]) -> tuple[range, list[int] | None, list[int]]:
    """The places of the step that begins there, their indices if there are buckets, and the cursors after it."""
    size = run.settings.global_batch_size
    if order := run.train_data.order:
        indices, after = order.take(start, cursors, size)
        return range(start, start + len(indices)), indices, after
    # The last epoch's last step may be short.
    return range(start, min(start + size, run.sample_limit or start + size)), None, []
