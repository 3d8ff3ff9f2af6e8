"""DMD2's losses, for each sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dstrainer.tasks.distill.rollout import Conditions
from dstrainer.tasks.video import flow_matching

_TIME_RANGE = (0.001, 0.999)


@dataclass
class DmdLosses:
    """The teacher, the fake score and the discriminator, at one time and with one noise for each sample."""

    networks: Mapping[str, Any]
    given: Conditions
    t: Tensor
    noise: Tensor

    @classmethod
    def drawn(
        cls, networks: Mapping[str, Any], given: Conditions, x: Tensor, seeds: Sequence[int], shift: float, purpose: str
    ) -> "DmdLosses":
        t = flow_matching.draw_times(
            seeds, x.device, shift=shift, distribution="uniform", purpose=f"time for the {purpose}"
        )
        return cls(
            networks, given, t.clamp(*_TIME_RANGE), flow_matching.draw_noise(seeds, x.shape[1:], x.device, purpose)
        )

    def distribution_matching(
        self, x: Tensor, unprompted: Conditions, guidance: float, within: Sequence[float]
    ) -> Tensor:
        with torch.no_grad():
            x_t, teacher = self._noised(x), self.networks["teacher"]
            real = self.given.denoise(teacher, x_t, self.t)
            if guidance != 1:
                scale = torch.where((within[0] <= self.t) & (self.t <= within[1]), guidance, 1.0)
                real = flow_matching.guided(
                    real, unprompted.denoise(teacher, x_t, self.t), flow_matching.spread(scale, x)
                )
            fake = self.given.denoise(self.networks["critic"], x_t, self.t)
            target = x - (fake - real) / flow_matching.spread((x - real).abs().flatten(1).mean(1) + 1e-6, x)
        return 0.5 * flow_matching.sample_mse(x, target)

    def fake_score(self, x: Tensor) -> Tensor:
        return flow_matching.sample_mse(self.given.denoise(self.networks["critic"], self._noised(x), self.t), x)

    def fooling(self, x: Tensor) -> Tensor:
        return softplus(-self._logit(x))

    def telling_apart(self, x: Tensor, real: Tensor) -> Tensor:
        return softplus(self._logit(x)) + softplus(-self._logit(real))

    def _logit(self, x: Tensor) -> Tensor:
        features = self.given.call(self.networks["teacher"], self._noised(x), self.t, halfway=True)
        return self.networks["discriminator"](features)

    def _noised(self, x: Tensor) -> Tensor:
        return flow_matching.noised(x, self.noise, self.t)
