"""The student's sampling, a chunk at a time and in a few steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dstrainer.models.wan.causal_transformer import CausalContext
from dstrainer.tasks.distill.options import Causal
from dstrainer.tasks.video import flow_matching


@dataclass
class Conditions:
    """What a network is given beside the noisy latents. `channels` is (B, C, T, H, W), and `audio` (B, T, features)."""

    prompt: Tensor
    channels: Tensor | None = None
    audio: Tensor | None = None

    def within(self, frames: range) -> "Conditions":
        if self.channels is None or self.audio is None:
            return self
        chosen = slice(frames.start, frames.stop)
        return replace(self, channels=self.channels[:, :, chosen], audio=self.audio[:, chosen])

    def call(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None, **options: Any) -> Tensor:
        joined = x if self.channels is None else torch.cat([x, self.channels], dim=1)
        return network(joined, t, self.prompt, self.audio, context, **options)

    def denoise(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None) -> Tensor:
        return flow_matching.denoised(x, self.call(network, x, t, context), t)


def roll_out(
    student: Any, given: Conditions, seeds: Sequence[int], shape: Sequence[int], times: Sequence[float], causal: Causal
) -> Tensor:
    """Clean latents, as predicted at the last of the times. Only that step of each chunk has a gradient."""
    device, layers = given.prompt.device, range(student.config.num_layers)
    noises = [flow_matching.draw_noise(seeds, shape, device, f"rollout {number}") for number in range(len(times))]
    past: list[dict[int, tuple[Tensor, Tensor]]] = []
    chunks = []
    for frames in causal.chunks(0, shape[1]):
        here, context = given.within(frames), CausalContext(causal, frames.start, past)
        x = None
        for number, (time, of_clip) in enumerate(zip(times, noises, strict=True), 1):
            noise, t = of_clip[:, :, frames.start : frames.stop], torch.full((len(seeds),), time, device=device)
            with torch.set_grad_enabled(torch.is_grad_enabled() and number == len(times)):
                x = here.denoise(student, noise if x is None else flow_matching.noised(x, noise, t), t, context)
        assert x is not None
        chunks.append(x)
        if frames.stop < shape[1]:
            # New mappings, since the backward pass will look at the old ones.
            known = [dict(past[layer]) if past else {} for layer in layers]
            with torch.no_grad():
                here.call(student, x, torch.zeros_like(t), replace(context, record=known))
            past = [{frame: of_layer[frame] for frame in causal.past_of(frames.stop)} for of_layer in known]
    return torch.cat(chunks, dim=2)
