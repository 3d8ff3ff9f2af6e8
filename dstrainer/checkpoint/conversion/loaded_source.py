"""Show a source of saved tensors as the tensors that transformers would load from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.conversion.naming import Naming
from dstrainer.checkpoint.source import Source
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key, tensor_key


def as_loaded(source: Source, model: Any) -> Source:
    """The weights of a source of one network, under the model's names in memory. It may have those already."""
    naming = Naming(model)
    (network,) = source.networks
    stored = {}
    for key, info in source.tensors.items():
        names = [split_key(name)[1] for name in (key, *info.aliases)]
        stored.update(dict.fromkeys(names, LazyTensor.in_source(source, key)))
    if not naming.foreign(stored):
        return source
    keys: dict[LazyTensor, list[str]] = {}
    for name, tensor in naming.loaded(stored).items():
        keys.setdefault(tensor, []).append(tensor_key(network, name))
    loaded = {}
    infos = {}
    for tensor, (key, *aliases) in keys.items():
        loaded[key] = tensor
        infos[key] = TensorInfo(tensor.shape, tensor.dtype, "frozen", tuple(aliases))
    return LoadedSource(path=source.path, format=source.format, tensors=infos, stored=source, loaded=loaded)


@dataclass(kw_only=True)
class LoadedSource(Source):
    """Tensors that are made from those of another source."""

    stored: Source
    loaded: dict[str, LazyTensor]

    def read(self, key: str, start: int, stop: int, *, ema: bool = False) -> torch.Tensor:
        return self.loaded[key].read(start, stop)

    def assets(self, network: str) -> dict[str, bytes]:
        return self.stored.assets(network)

    def files(self) -> list[Path]:
        return self.stored.files()

    def verify(self) -> None:
        self.stored.verify()
