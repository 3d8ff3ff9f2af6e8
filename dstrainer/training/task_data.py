"""Ask a task for its data, and check it before any model is built."""

from dstrainer.api.task import Samples, Task
from dstrainer.config import TrainConfig
from dstrainer.data.loader import BatchMaker
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.training.bad_samples import report_left_out


def open_data(task: Task, config: TrainConfig, world: HostGroup) -> tuple[BatchMaker, BatchMaker | None]:
    """The training data, and the validation data if there is any. Call on all ranks."""
    with world.sharing_errors():
        train_samples = task.train_data()
        val_samples = task.val_data()
        _check_samples(train_samples, f"{type(task).__name__}.train_data()", config)
        validation = config.validation
        if val_samples is not None:
            _check_samples(val_samples, f"{type(task).__name__}.val_data()", config)
        elif validation.at_start or validation.every or validation.every_epochs:
            raise UserError(
                "The --validation options need validation data, and the task has none: give --task.val_data."
            )

    lengths = [len(samples) for samples in (train_samples, val_samples) if samples is not None]
    of_ranks = world.all_gather(lengths)
    for rank, of_rank in enumerate(of_ranks):
        if of_rank != of_ranks[0]:
            raise UserError(
                f"Rank {rank} finds {of_rank} samples, and rank 0 {of_ranks[0]}. Give all hosts the same data."
            )

    train_data = BatchMaker(task, train_samples, config.seed, training=True)
    if val_samples is None:
        return train_data, None
    return train_data, BatchMaker(task, val_samples, config.seed, training=False)


def _check_samples(samples: Samples, origin: str, config: TrainConfig) -> None:
    report_left_out(samples, config.max_unreadable)
    if not len(samples):
        raise UserError(f"{origin} has no samples.")
