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
    # CLIP's features of the first frame.
    image: Tensor | None = None
    # The clean latents that stand in for the leading frames, as in Wan 2.2 5B. They are at time 0 throughout.
    given: Tensor | None = None

    def for_frames(self, frames: range) -> "Conditions":
        chosen = slice(frames.start, frames.stop)
        part = replace(self, given=None)
        if self.channels is not None:
            part.channels = self.channels[:, :, chosen]
        if self.audio is not None:
            part.audio = self.audio[:, chosen]
        if self.given is not None and frames.start < self.given_frames:
            part.given = self.given[:, :, chosen]
        return part

    @property
    def given_frames(self) -> int:
        return 0 if self.given is None else self.given.shape[2]

    def call(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None, **options: Any) -> Tensor:
        """Run the network on x and these conditions."""
        if self.given is not None:
            x = self._with_given(x)
            is_noisy = torch.arange(x.shape[2], device=t.device) >= self.given_frames
            t = t.view(len(t), -1) * is_noisy
        joined = x if self.channels is None else torch.cat([x, self.channels], dim=1)
        return network(joined, t, self.prompt, self.audio, context, image=self.image, **options)

    def denoise(self, network: Any, x: Tensor, t: Tensor, context: CausalContext | None = None) -> Tensor:
        """The network's prediction of the clean latents."""
        return self._with_given(flow_matching.predict_clean(x, self.call(network, x, t, context), t))

    def _with_given(self, x: Tensor) -> Tensor:
        if self.given is None:
            return x
        return torch.cat([self.given, x[:, :, self.given_frames :]], dim=2)


class Rollout:
    """Generates one chunk after another, and keeps only what the next one attends to."""

    def __init__(self, student: Any, times: Sequence[float], causal: Causal) -> None:
        self._student = student
        self._times = times
        self._context = CausalContext(causal)
        # The last chunk with its conditions. It is cached only if another one follows.
        self._last: tuple[Tensor, Conditions] | None = None

    def next_chunk(self, conditions: Conditions, noises: Sequence[Tensor]) -> Tensor:
        """Clean latents, as predicted at the last of the times, each of which has a noise. Only it has a gradient."""
        if self._last:
            self._cache(*self._last)
        x = None
        for step, (time, noise) in enumerate(zip(self._times, noises, strict=True)):
            t = torch.full((len(noise),), time, device=noise.device)
            is_last = step == len(self._times) - 1
            with torch.set_grad_enabled(torch.is_grad_enabled() and is_last):
                x_t = noise if x is None else flow_matching.add_noise(x, noise, t)
                x = conditions.denoise(self._student, x_t, t, self._context)
        assert x is not None
        self._last = (x, conditions)
        return x

    @torch.no_grad()
    def _cache(self, x: Tensor, conditions: Conditions) -> None:
        """Fill the KV cache by a pass over the clean chunk: a copy, since the backward pass will read the old one."""
        context = self._context
        layers = range(self._student.config.num_layers)
        cache = [dict(context.past[layer]) if context.past else {} for layer in layers]
        conditions.call(self._student, x, torch.zeros(len(x), device=x.device), replace(context, record=cache))
        next_frame = context.first_frame + x.shape[2]
        visible_frames = context.causal.past_of(next_frame)
        past = []
        for layer_cache in cache:
            past.append({frame: layer_cache[frame] for frame in visible_frames})
        self._context = CausalContext(context.causal, next_frame, past)


def roll_out(
    student: Any,
    conditions: Conditions,
    seeds: Sequence[int],
    shape: Sequence[int],
    times: Sequence[float],
    causal: Causal,
) -> Tensor:
    """Generate whole clips, whose latents have this shape."""
    device = conditions.prompt.device
    noises = [flow_matching.draw_noise(seeds, shape, device, f"rollout {step}") for step in range(len(times))]
    rollout = Rollout(student, times, causal)
    chunks = []
    for frames in causal.chunks(0, shape[1]):
        chunk_noises = [noise[:, :, frames.start : frames.stop] for noise in noises]
        chunks.append(rollout.next_chunk(conditions.for_frames(frames), chunk_noises))
    return torch.cat(chunks, dim=2)
