"""Read a file's fp8 weights with their scales, without which they are off by orders of magnitude."""

import re
from collections.abc import Iterable
from dataclasses import replace

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.conversion.loaded_source import LoadedSource
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.weights import Weights
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key

# SCB is bitsandbytes' name for the scales of an int8 weight.
_SCALE = re.compile("scale|SCB")


def with_scales_applied(source: Source, live_keys: Iterable[str]) -> Source:
    """The source with each scaled weight as the values that it stands for. Refuses scales that it cannot apply."""
    live_endings = {_split(key)[1] for key in live_keys}
    if source.format not in ("safetensors", "torch") or not _foreign_scales(source, live_endings):
        return source
    source = _dequantized(source)
    layers = {_split(key)[0] for key, info in source.tensors.items() if info.dtype.itemsize == 1}
    for key in _foreign_scales(source, live_endings):
        if _split(key)[0] in layers:
            raise UserError(
                f"{source.path} is quantized with scales that cannot be applied, such as {split_key(key)[1]}. "
                "Give 16-bit weights, or fp8 ones with a scale_weight or weight_scale for each tensor or row."
            )
    return source


def _split(key: str) -> tuple[str, str]:
    """A tensor's layer, and its name within that."""
    layer, _, ending = split_key(key)[1].rpartition(".")
    return layer, ending


def _foreign_scales(source: Source, live_endings: set[str]) -> list[str]:
    """A scale that the model has too is a tensor like any other."""
    scales = [key for key in source.tensors if _SCALE.search(_split(key)[1])]
    return [key for key in scales if _split(key)[1] not in live_endings]


def _dequantized(source: Source) -> Source:
    # The first file is the weights' own, or the index of their shards.
    weights = Weights.in_files(source.files()[:1])
    loaded = {}
    infos = {}
    for key, info in source.tensors.items():
        name = split_key(key)[1]
        if name in weights.tensors:
            values = weights.original(name)
            loaded[key] = LazyTensor(info.shape, values.dtype, values.read)
            infos[key] = replace(info, dtype=values.dtype)
    return LoadedSource(path=source.path, format=source.format, tensors=infos, stored=source, loaded=loaded)
