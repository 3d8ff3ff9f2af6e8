"""The mean loss over the validation data, with each sample counted once on any layout."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from dstrainer.api.task import Step, Task
from dstrainer.config.resolved import ResolvedConfig
from dstrainer.data.loader import BatchMaker, load_batches
from dstrainer.data.order import MicroBatch, assign_to_ranks, cut
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.training.bad_samples import merge_causes
from dstrainer.training.loss_sums import LossSums, means_over_ranks
from dstrainer.utils.batch_size import accumulation_steps
from dstrainer.utils.seeding import seed_host_and_device
from dstrainer.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class Evaluator:
    """Runs the networks, with whichever weights they have, over the validation data."""

    task: Task
    config: ResolvedConfig
    engine: Engine
    data: BatchMaker | None
    world: HostGroup

    def evaluate(self, step: int) -> dict[str, float]:
        """Call on all ranks. A task with validation settings has `NAME/SETTING` for each, and the first as `NAME`."""
        settings = self.task.validation_settings()
        if not settings:
            return self._evaluate_under(None, step)
        means: dict[str, float] = {}
        for setting in settings:
            of_setting = self._evaluate_under(setting, step)
            if not means:
                means.update(of_setting)
            for name, value in of_setting.items():
                means[f"{name}/{setting}"] = value
        return means

    def _evaluate_under(self, setting: str | None, step: int) -> dict[str, float]:
        if self.data is None:
            raise UserError("The task has no validation data: give --task.val_data.")
        self.task.begin_step(Step(step, self.config.seed, training=False, setting=setting))
        sums = LossSums()
        unreadable = []
        with self.engine.networks.evaluating():
            for batch in load_batches(self.data, self._micro_batches(self.data)):
                seed_host_and_device(self.config.seed, "validation", batch.plan.places[0])
                sums.add(self.engine.forward(batch.content), batch.count)
                unreadable.append(batch.unreadable)

        of_ranks = self.world.all_gather((sums.read(), merge_causes(unreadable)))
        for cause in merge_causes(causes for _, causes in of_ranks).values():
            logger.warning("Left out of validation: %s", cause)
        means = means_over_ranks(totals for totals, _ in of_ranks)
        if not means:
            raise UserError(f"{type(self.task).__name__}.count is 0 for every validation batch.")
        return means

    def _micro_batches(self, data: BatchMaker) -> list[MicroBatch]:
        """This rank's. All ranks get equally many, since ZeRO-3 needs all of them in each forward pass."""
        places = range(len(data.samples))[: self.config.validation.max_samples]
        buckets: list[Sequence[int]] = [places]
        if data.order:
            buckets = [members[members < len(places)].tolist() for members in data.order.members]
        pieces = []
        for bucket in buckets:
            pieces += cut(bucket, self.config.micro_batch_size)
        per_rank = accumulation_steps(len(pieces), 1, self.world.size)
        return assign_to_ranks(pieces, per_rank, self.world.rank, self.world.size)
