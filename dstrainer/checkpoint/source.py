"""The one interface to checkpoints and weights of every format. Reading needs no process group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import torch

from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.run_state import RunState
from dstrainer.optim.moments import Moments
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key


@dataclass(kw_only=True)
class Source(ABC):
    """A checkpoint or a weights file, read by ranges of flattened tensors.

    A file that is missing, cut or inconsistent raises DamagedCheckpointError, which names it.
    """

    path: Location
    format: str
    tensors: dict[str, TensorInfo]
    step: int = 0
    world_size: int | None = None
    stage: int | None = None
    has_ema: bool = False
    run_state: RunState = field(default_factory=RunState)

    @property
    def networks(self) -> list[str]:
        """The names of the networks that have a tensor or an alias here, in order of appearance."""
        keys: list[str] = []
        for key, info in self.tensors.items():
            keys += [key, *info.aliases]
        return list(dict.fromkeys(split_key(key)[0] for key in keys))

    def has_ema_of(self, key: str) -> bool:
        """Whether the tensor has EMA weights. A run may keep them for only some of its networks."""
        return self.has_ema and self.tensors[key].role == "trained"

    @abstractmethod
    def read(self, key: str, start: int, stop: int, *, ema: bool = False) -> torch.Tensor:
        """Read a flat range in its stored dtype: a trained tensor's master weights, or with `ema` its EMA weights.

        A tensor without EMA weights is returned as it is. The caller must not write to the result.
        """

    def read_moments(self, key: str, start: int, stop: int) -> list[Moments]:
        """Read optimizer state, as consecutive pieces that cover the range. The tensor must have an `encoding`."""
        raise KeyError(key)

    def assets(self, network: str) -> dict[str, bytes]:
        """The files, by relative name, that belong beside the network's weights: its config and tokenizer."""
        return {}

    def file_names(self, network: str) -> list[str] | None:
        """The names of the tensors in the files of the model that the network's config came with, if they are known."""
        return None

    @abstractmethod
    def files(self) -> list[Path]:
        """The source's files in the local file system. A source at a URL has none."""

    def file_count(self) -> int:
        return len(self.files())

    def stored_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files())

    @abstractmethod
    def verify(self) -> None:
        """Read every byte and check it against whatever checksums the format has."""
