"""The description of a whole tensor, live or stored."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from dstrainer.optim.moments import Encoding
from dstrainer.tensors.keys import split_key

Role = Literal["trained", "frozen", "buffer"]


@dataclass(frozen=True)
class TensorInfo:
    """One parameter or buffer. `aliases` are the keys of the tensors that are tied to it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    role: Role
    aliases: tuple[str, ...] = ()
    # None where the tensor has no optimizer state.
    encoding: Encoding | None = None
    optimizer_step: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def of_networks(tensors: Mapping[str, TensorInfo], networks: Collection[str]) -> dict[str, TensorInfo]:
    """The tensors that belong to one of `networks`, under their own key or a tied one."""
    selected = {}
    for key, info in tensors.items():
        if any(split_key(name)[0] in networks for name in (key, *info.aliases)):
            selected[key] = info
    return selected
