"""When no setting of the trainer fits, search the task's own options too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrainer.errors import UserError
from dstrainer.plan.encoder_memory import HasEncoders, TaskOptions
from dstrainer.plan.parameter_shapes import build_on_meta_device, take_inventory, with_encoders
from dstrainer.plan.search import Candidate, Search


@dataclass
class SavingsSearch:
    task: HasEncoders
    # That of the task as it is. Its traces serve all variants, since none of them has more activations.
    search: Search
    may_grow: bool

    def choose(self) -> Candidate | None:
        """Add the task's savings one by one until the run fits, and then drop those that it can do without."""
        taken: list[TaskOptions] = []
        for saving in self.task.memory_savings():
            taken.append(saving)
            if choice := self._fastest_with(taken):
                return self._without_needless(taken, choice)
        return None

    def _without_needless(self, taken: list[TaskOptions], choice: Candidate) -> Candidate:
        for saving in reversed(taken[:-1]):
            fewer = [each for each in taken if each is not saving]
            other = self._fastest_with(fewer)
            if other and other.settings.config.deepspeed == choice.settings.config.deepspeed:
                taken = fewer
                choice = other
        return choice

    def _fastest_with(self, savings: Sequence[TaskOptions]) -> Candidate | None:
        options: dict[str, Any] = {}
        for saving in savings:
            options |= saving
        settings = self.search.settings
        try:
            task = self.task.planned_with(options)
            networks, other_device_bytes = build_on_meta_device(task, settings)
        except UserError:
            # The task refuses these options beside its others.
            return None
        inventory = with_encoders(take_inventory(task, networks, settings.config, other_device_bytes), task)
        choice = replace(self.search, inventory=inventory).fastest(may_grow=self.may_grow)
        return choice._replace(task_options=options) if choice else None
