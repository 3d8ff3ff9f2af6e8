"""Find each tensor of a loaded transformers model in its files, whose names and shapes may be others."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.originals import Original, loses_bits
from dstrainer.checkpoint.source import Source
from dstrainer.tensors.keys import DEFAULT_NETWORK, tensor_key

_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


@dataclass(frozen=True)
class _Part:
    """A stored tensor, and a view on the meta device that says where it lies in the loaded one."""

    key: str
    view: torch.Tensor


def find_originals(model: Any, precision: torch.dtype) -> Iterator[tuple[torch.Tensor, Original | None]]:
    """Yield each tensor that loading has rounded, with its original, or with None if it is not found in the files."""
    folder = _folder_of(model)
    source = open_weights(folder) if folder else None
    if source is None or not any(loses_bits(info.dtype, precision) for info in source.tensors.values()):
        return
    names: dict[torch.Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.dtype == precision and "lora_" not in name:
            names.setdefault(tensor, []).append(_PEFT_WRAPPERS.sub("", name))
    for tensor, aliases in names.items():
        shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
        parts = None
        for name in aliases:
            parts = _parts_of(model, name, shape, source)
            if parts:
                break
        if not parts:
            yield tensor, None
            continue
        stored_dtype = source.tensors[parts[0].key].dtype
        if loses_bits(stored_dtype, precision):
            yield tensor, Original(stored_dtype, _reader(source, parts))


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


class _ViewsOnly(TorchFunctionMode):
    """Skips copies, which would forget where in the loaded tensor they came from."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("contiguous", "clone"):
            return args[0]
        return function(*args, **(kwargs or {}))


def _parts_of(model: Any, name: str, shape: tuple[int, ...], source: Source) -> list[_Part] | None:
    """The stored tensors that make up a loaded one, found by undoing transformers' conversion on the meta device."""
    from transformers.core_model_loading import revert_weight_conversion

    whole = torch.empty(shape, device="meta")
    layouts = [{name: whole}]
    try:
        with _ViewsOnly():
            layouts.insert(0, revert_weight_conversion(model, {name: whole}))
    except (IndexError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError):
        pass  # A conversion that needs several loaded tensors at once.
    prefix = f"{model.base_model_prefix}."
    for layout in layouts:
        parts = []
        for stored, view in layout.items():
            spellings = (stored, stored.removeprefix(prefix), prefix + stored)
            keys = [tensor_key(DEFAULT_NETWORK, spelling) for spelling in spellings]
            key = next((key for key in keys if key in source.tensors), None)
            if key and source.tensors[key].shape == view.shape and (view is whole or view._base is whole):
                parts.append(_Part(key, view))
        if sum(part.view.numel() for part in parts) == whole.numel():
            return parts
    return None


def _reader(source: Source, parts: list[_Part]) -> Callable[[int, int], torch.Tensor]:
    """A function that reads a flat range of the loaded tensor from its stored parts."""

    def read_ranges(start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start)
        for part in parts:
            offset = int(part.view.storage_offset())
            first = max(start, offset)
            end = min(stop, offset + part.view.numel())
            if first < end:
                values[first - start : end - start] = source.read(part.key, first - offset, end - offset)
        return values

    def assemble() -> torch.Tensor:
        values = torch.empty(sum(part.view.numel() for part in parts))
        for part in parts:
            stored = source.read(part.key, 0, part.view.numel()).view(part.view.shape)
            values.as_strided(part.view.shape, part.view.stride(), part.view.storage_offset()).copy_(stored)
        return values

    if all(part.view.is_contiguous() for part in parts):
        return read_ranges
    # A tensor that is stored transposed has to be read whole.
    return lambda start, stop: _latest(assemble)[start:stop]


def forget_assembled() -> None:
    """Free the one tensor that is kept between reads. Call after a round of reading."""
    _latest.cache_clear()


@functools.lru_cache(maxsize=1)
def _latest(assemble: Callable[[], torch.Tensor]) -> torch.Tensor:
    return assemble()
