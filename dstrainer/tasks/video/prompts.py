"""A task's prompts: their embeddings, the fixed ones, and dropout."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dstrainer.models.video.cached_encoding import CachedEncoders
from dstrainer.models.video.family import Family
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.task import VideoTask


@dataclass(eq=False)
class Prompts:
    """`task` says on which device and in which step they are needed."""

    task: VideoTask
    family: Family
    encoders: CachedEncoders
    _fixed: dict[str, Tensor] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the encoded prompts: a loader worker must not get tensors on the device."""
        return vars(self) | {"_fixed": {}}

    def of(self, text: str) -> Any:
        """The prompt's cached or pending embedding."""
        return self.encoders.cached_or_pending("text", text, lambda: text)

    def zeros(self) -> Tensor:
        return torch.zeros(self.family.options.text_length, self.family.text_width)

    def fixed(self, text: str, count: int) -> Tensor:
        """A batch of `count` copies of a prompt's embedding, which is computed only once."""
        device = self.task.device
        if device.type == "meta":
            return self.zeros().expand(count, -1, -1)
        if text not in self._fixed:
            self._fixed[text] = self.family.stack_prompts(self.encoders.resolve([self.of(text)], device))
        return self._fixed[text].expand(count, -1, -1)

    def dropped(self, seeds: list[int], share: float) -> list[bool]:
        """Whether each sample's prompt is dropped. None is outside training."""
        share = share if self.task.step.training else 0.0
        return [flow_matching.seeded_rng(seed, "prompt dropout").random() < share for seed in seeds]

    def with_dropout(self, prompts: Tensor, seeds: list[int], share: float) -> Tensor:
        """Replace the dropped prompts with the empty one."""
        dropped = self.dropped(seeds, share)
        if not any(dropped):
            return prompts
        mask = torch.tensor(dropped, device=prompts.device)[:, None, None]
        return torch.where(mask, self.fixed("", 1), prompts)
