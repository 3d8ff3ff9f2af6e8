"""Encode through the latent cache. The loader reads what it has; the rest is encoded on the device, and fills it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip
from dstrainer.data.video.latent_cache import LatentCache, entry_name
from dstrainer.models.video.encoders import FrozenEncoder


@dataclass
class PendingInput:
    """An input that the named encoder has yet to encode, and the cache entry for the result."""

    encoder: str
    raw: Any
    entry: str | None


@dataclass
class CachedEncoders:
    """A task's encoders by name, and the cache of their results if there is one."""

    encoders: dict[str, FrozenEncoder]
    cache: LatentCache | None

    def cached_or_pending(self, encoder: str, key: object, make: Callable[[], Any]) -> Tensor | PendingInput:
        """Return the cached result, or else the input that `make()` gives. `key` is all that `make()` depends on."""
        if self.cache is None:
            return PendingInput(encoder, make(), None)
        entry = entry_name(encoder, self.encoders[encoder].digest, key)
        cached = self.cache.get(entry)
        return PendingInput(encoder, make(), entry) if cached is None else cached

    def latents_of(self, clip: Clip, column: str = "video", *, shown: Tensor | None = None, how: object = None) -> Any:
        """The clip's cached or pending latents. `shown` is a mask of the pixels to keep, and `how` its cache key."""
        return self.cached_or_pending("vae", (clip.key(column), how), lambda: (clip.pixels(column), shown))

    def resolve(self, items: Sequence[Tensor | PendingInput], device: torch.device) -> list[Tensor]:
        """Return the items as tensors on the device. The pending ones, all for one encoder, are encoded and cached."""
        pending = [item for item in items if isinstance(item, PendingInput)]
        results = []
        if pending:
            encoder = self.encoders[pending[0].encoder]
            results = encoder.encode_each([item.raw for item in pending], device)
        for item, result in zip(pending, results, strict=True):
            if self.cache and item.entry:
                self.cache.put(item.entry, result)
        encoded = iter(results)
        return [next(encoded) if isinstance(item, PendingInput) else item.to(device) for item in items]
