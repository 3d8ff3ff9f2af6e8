"""The loader reads what the cache has. The rest is encoded on the device, and fills the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.latent_cache import LatentCache, entry_name
from dstrainer.models.wan.encoders import FrozenEncoder


@dataclass
class Pending:
    """An input for the encoder of that name."""

    encoder: str
    raw: Any
    entry: str | None


@dataclass
class Encoding:
    encoders: dict[str, FrozenEncoder]
    cache: LatentCache | None

    def later(self, encoder: str, key: object, make: Callable[[], Any]) -> Tensor | Pending:
        """`key` is all that `make()` depends on."""
        if self.cache is None:
            return Pending(encoder, make(), None)
        entry = entry_name(encoder, self.encoders[encoder].digest, key)
        cached = self.cache.get(entry)
        return Pending(encoder, make(), entry) if cached is None else cached

    def now(self, items: Sequence[Tensor | Pending], device: torch.device) -> list[Tensor]:
        pending = [item for item in items if isinstance(item, Pending)]
        results = (
            self.encoders[pending[0].encoder].encode_each([item.raw for item in pending], device) if pending else []
        )
        for item, result in zip(pending, results, strict=True):
            if self.cache and item.entry:
                self.cache.put(item.entry, result)
        fresh = iter(results)
        return [next(fresh) if isinstance(item, Pending) else item.to(device) for item in items]
