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

    def for_frames(self, frames: range) -> "Conditions":
        if self.channels is None or self.audio is None:
            return self
        chosen = slice(frames.start, frames.stop)
        return replace(self, channels=self.channels[:, :, chosen], audio=self.audio[:, chosen])

    def call(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None, **options: Any) -> Tensor:
        """Run the network on x and these conditions."""
        joined = x if self.channels is None else torch.cat([x, self.channels], dim=1)
        return network(joined, t, self.prompt, self.audio, context, **options)

    def denoise(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None) -> Tensor:
        """The network's prediction of the clean latents."""
        return flow_matching.predict_clean(x, self.call(network, x, t, context), t)


def roll_out(
    student: Any,
    conditions: Conditions,
    seeds: Sequence[int],
    shape: Sequence[int],
    times: Sequence[float],
    causal: Causal,
) -> Tensor:
    """Generate clean latents, as predicted at the last of the times. Only that step of each chunk has a gradient."""
    device = conditions.prompt.device
    num_frames = shape[1]
    noises = [flow_matching.draw_noise(seeds, shape, device, f"rollout {step}") for step in range(len(times))]
    # Each layer's keys and values, by latent frame.
    past: list[dict[int, tuple[Tensor, Tensor]]] = []
    chunks = []
    for frames in causal.chunks(0, num_frames):
        chunk_conditions = conditions.for_frames(frames)
        context = CausalContext(causal, frames.start, past)
        x = None
        for step, time in enumerate(times):
            noise = noises[step][:, :, frames.start : frames.stop]
            t = torch.full((len(seeds),), time, device=device)
            is_last = step == len(times) - 1
            with torch.set_grad_enabled(torch.is_grad_enabled() and is_last):
                x_t = noise if x is None else flow_matching.add_noise(x, noise, t)
                x = chunk_conditions.denoise(student, x_t, t, context)
        assert x is not None
        chunks.append(x)
        if frames.stop < num_frames:
            # A pass over the clean chunk fills the KV cache: a copy, since the backward pass will read the old one.
            cache = [dict(past[layer]) if past else {} for layer in range(student.config.num_layers)]
            with torch.no_grad():
                chunk_conditions.call(student, x, torch.zeros_like(t), replace(context, record=cache))
            visible_frames = causal.past_of(frames.stop)
            past = []
            for layer_cache in cache:
                past.append({frame: layer_cache[frame] for frame in visible_frames})
    return torch.cat(chunks, dim=2)
