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
    """The losses from the teacher, the critic and the discriminator, at one time and one noise for each sample."""

    networks: Mapping[str, Any]
    conditions: Conditions
    t: Tensor
    noise: Tensor

    @classmethod
    def draw(
        cls,
        networks: Mapping[str, Any],
        conditions: Conditions,
        x: Tensor,
        seeds: Sequence[int],
        shift: float,
        purpose: str,
    ) -> "DmdLosses":
        """Draw the times and the noise for latents like `x`."""
        t = flow_matching.draw_times(
            seeds, x.device, shift=shift, distribution="uniform", purpose=f"time for the {purpose}"
        )
        noise = flow_matching.draw_noise(seeds, x.shape[1:], x.device, purpose)
        return cls(networks, conditions, t.clamp(*_TIME_RANGE), noise)

    def distribution_matching(
        self, x: Tensor, unconditional: Conditions, guidance: float, guidance_times: Sequence[float]
    ) -> Tensor:
        """The student's loss, whose gradient is the critic's prediction less the guided teacher's, normalised."""
        with torch.no_grad():
            x_t = self._add_noise(x)
            teacher = self.networks["teacher"]
            real = self.conditions.denoise(teacher, x_t, self.t)
            if guidance != 1:
                is_guided = (guidance_times[0] <= self.t) & (self.t <= guidance_times[1])
                scale = flow_matching.broadcast_to_latents(torch.where(is_guided, guidance, 1.0), x)
                real = flow_matching.apply_guidance(real, unconditional.denoise(teacher, x_t, self.t), scale)
            fake = self.conditions.denoise(self.networks["critic"], x_t, self.t)
            normalizer = (x - real).abs().flatten(1).mean(1) + 1e-6
            target = x - (fake - real) / flow_matching.broadcast_to_latents(normalizer, x)
        return 0.5 * flow_matching.sample_mse(x, target)

    def critic_loss(self, x: Tensor) -> Tensor:
        """The critic, DMD's fake score, learns to denoise the student's samples."""
        denoised = self.conditions.denoise(self.networks["critic"], self._add_noise(x), self.t)
        return flow_matching.sample_mse(denoised, x)

    def generator_loss(self, x: Tensor) -> Tensor:
        """The student's side of the GAN loss."""
        return softplus(-self._logit(x))

    def discriminator_loss(self, x: Tensor, real: Tensor) -> Tensor:
        return softplus(self._logit(x)) + softplus(-self._logit(real))

    def _logit(self, x: Tensor) -> Tensor:
        features = self.conditions.call(self.networks["teacher"], self._add_noise(x), self.t, halfway=True)
        return self.networks["discriminator"](features)

    def _add_noise(self, x: Tensor) -> Tensor:
        return flow_matching.add_noise(x, self.noise, self.t)
