"""Find each tensor of a loaded transformers model in its files, whose names and shapes may be others."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.conversion.naming import Naming
from dstrainer.checkpoint.formats.hf_files import read_file_names
from dstrainer.checkpoint.formats.peft_names import COPIED_TENSOR, base_name
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.originals import Original, loses_bits
from dstrainer.tensors.keys import split_key


def find_originals(model: Any, precision: torch.dtype) -> Iterator[tuple[torch.Tensor, Original | None]]:
    """Yield each tensor that loading has rounded, with its original, or with None if it is not found in the files."""
    folder = _folder_of(model)
    source = open_weights(folder) if folder else None
    if source is None or not any(loses_bits(info.dtype, precision) for info in source.tensors.values()):
        return
    stored = {split_key(key)[1]: LazyTensor.in_source(source, key) for key in source.tensors}
    # The model may also be one whose code loads its files as they are.
    loaded = stored | Naming(model).loaded(stored)
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.dtype == precision and "lora_" not in name:
            names.setdefault(tensor, []).append(base_name(COPIED_TENSOR.sub(r"\1.\3", name)))
    for tensor, aliases in names.items():
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
        fitting = [loaded[name] for name in aliases if name in loaded and _begins(loaded[name].shape, shape)]
        if not fitting:
            yield tensor, None
        elif loses_bits(fitting[0].dtype, precision):
            yield tensor, _original(fitting[0])


def file_names_of(network: Any) -> list[str] | None:
    """The names in the files that a transformers model, which peft may wrap, was loaded from."""
    is_transformers = hasattr(network, "base_model_prefix") and hasattr(network, "name_or_path")
    folder = _folder_of(network) if is_transformers else None
    return read_file_names(folder) if folder else None


def _begins(stored: tuple[int, ...], live: tuple[int, ...]) -> bool:
    """Whether the live tensor may be the stored one, or that with more rows, as an embedding with new tokens is."""
    return len(stored) == len(live) and stored[1:] == live[1:] and stored[:1] <= live[:1]


def _original(stored: LazyTensor) -> Original:
    def read(start: int, stop: int) -> torch.Tensor:
        if stop <= stored.numel:
            return stored.read(start, stop)
        # NaN rounds to no live value, so a new row stays as it is.
        values = torch.full([stop - start], torch.nan, dtype=stored.dtype)
        if start < stored.numel:
            values[: stored.numel - start] = stored.read(start, stored.numel)
        return values

    return Original(stored.dtype, read)


def _folder_of(model: Any) -> Path | None:
    """The folder that the model was loaded from, which may be in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    name = model.name_or_path
    if not name:
        return None
    if Path(name).is_dir():
        return Path(name)
    if name.count("/") > 1:
        return None
    revision = getattr(model.config, "_commit_hash", None)
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
