"""Read plain weights: a safetensors file, a state dict of torch.save, or a model's folder with either."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from dstrainer.checkpoint.formats.flat_source import (
    FlatArray,
    Piece,
    PiecedSource,
    Stored,
    memory_identity,
    stored_whole,
)
from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, read_object, read_weight_map
from dstrainer.checkpoint.formats.peft_names import in_memory_name
from dstrainer.checkpoint.formats.safe_pickle import load_pickle, verify_pickle
from dstrainer.checkpoint.formats.safetensors_header import Entry, read_header
from dstrainer.checkpoint.source import Source
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.tensors.raw_bytes import as_bytes

log = logging.getLogger(__name__)

_SAFETENSORS = ".safetensors"
_PICKLES = (".pt", ".pth", ".bin", ".ckpt")
_INDEX = ".index.json"
# In order of preference.
_MODEL_FILES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.bin",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_DIFFUSERS_LORA_FILE = "pytorch_lora_weights.safetensors"
_WRAPPERS = ("state_dict", "module", "model")

# The tensors of a file, and its aliases with the names that they stand for.
_Content = tuple[dict[str, Stored], dict[str, str]]


@dataclass(kw_only=True)
class _WeightsSource(PiecedSource):
    is_adapter: bool

    def assets(self, network: str) -> dict[str, bytes]:
        assets = super().assets(network)
        return {name: data for name, data in assets.items() if self.is_adapter or name != ADAPTER_CONFIG}

    def _verify_file(self, path: Path) -> None:
        if path.suffix in _PICKLES:
            verify_pickle(path)
        elif path.suffix == _SAFETENSORS:
            # The format has no checksums, so this finds only what the disk cannot read.
            size = path.stat().st_size
            chunk = 2**24
            for start in range(0, size, chunk):
                _read_into(torch.empty(min(chunk, size - start), dtype=torch.uint8), path, start)


def open_weights(path: Path) -> Source | None:
    """Open a weights file, or the one in a folder. Return None if there is none.

    A saved LoRA adapter gets the names that peft has in memory.
    """
    file = _weights_in(path) if path.is_dir() else path
    if file is None or not file.is_file() or not file.name.endswith((_SAFETENSORS, _INDEX, *_PICKLES)):
        return None
    paths = [file]
    if file.name.endswith(_INDEX):
        (stored, ties), shards = _read_shards(file)
        paths += shards
    else:
        stored, ties = _read_file(file)
    is_adapter = file.name in _ADAPTER_FILES and (file.parent / ADAPTER_CONFIG).is_file()
    if is_adapter:
        config = read_object(file.parent / ADAPTER_CONFIG)
        stored = {in_memory_name(name, config): tensor for name, tensor in stored.items()}
        ties = {in_memory_name(alias, config): in_memory_name(name, config) for alias, name in ties.items()}
    return _WeightsSource(
        path=path,
        format="safetensors" if paths[-1].suffix == _SAFETENSORS else "torch",
        stored=stored,
        ties=ties,
        paths=paths,
        asset_folders=[file.parent],
        is_adapter=is_adapter,
    )


def _weights_in(folder: Path) -> Path | None:
    model = _first_existing(folder, _MODEL_FILES)
    adapter = _first_existing(folder, _ADAPTER_FILES)
    if model and adapter:
        raise UserError(f"{folder} holds both {model.name} and {adapter.name}. Name the file that you mean.")
    if model or adapter:
        return model or adapter
    shard = next(folder.glob("*-of-*.safetensors"), None)
    if shard:
        raise DamagedCheckpointError(f"{shard} is a shard whose index is missing. Restore the {_INDEX} file beside it.")
    return _first_existing(folder, (_DIFFUSERS_LORA_FILE,))


def _first_existing(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The first of those weights files that the folder has, whole or as an index of shards."""
    for name in names:
        for path in (folder / name, folder / (name + _INDEX)):
            if path.is_file():
                return path
    return None


def _read_shards(index: Path) -> tuple[_Content, list[Path]]:
    """The content of all the shards that an index lists, and their paths."""
    weight_map = read_weight_map(index)
    if not weight_map or not all(isinstance(name, str) for name in weight_map.values()):
        raise DamagedCheckpointError(f"{index} has no weight_map from tensors to files. Restore it from a copy.")
    shards = {name: _shard_path(index, name) for name in dict.fromkeys(weight_map.values())}
    stored: dict[str, Stored] = {}
    ties: dict[str, str] = {}
    for shard_name, shard in shards.items():
        own, own_ties = _read_file(shard)
        listed = {name for name, file_name in weight_map.items() if file_name == shard_name}
        missing = listed - own.keys() - own_ties.keys()
        unlisted = own.keys() - listed
        if missing or unlisted:
            raise DamagedCheckpointError(
                f"{shard} and {index.name} come from different saves: they disagree on {min(missing | unlisted)}. "
                "Put the files of one save in the folder."
            )
        stored |= own
        ties |= own_ties
    ties = {alias: name for alias, name in ties.items() if alias not in stored}
    return (stored, ties), list(shards.values())


def _shard_path(index: Path, name: str) -> Path:
    # Links are followed, since the files of a model in Hugging Face's cache are all links.
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
        raise DamagedCheckpointError(f"{index} points outside its folder, to {name!r}. Correct or restore the index.")
    if not (index.parent / name).is_file():
        raise DamagedCheckpointError(f"{index.parent / name} is missing, though {index.name} lists it. Restore it.")
    return index.parent / name


def _read_file(path: Path) -> _Content:
    return _read_safetensors(path) if path.suffix == _SAFETENSORS else _read_state_dict(path)


def _read_safetensors(path: Path) -> _Content:
    header = read_header(path)
    stored = {name: _stored_entry(path, entry) for name, entry in header.entries.items()}
    # safetensors' save_model, like our export, notes each name that it left out with the one that it kept.
    notes = {alias: name for alias, name in header.metadata.items() if isinstance(name, str) and alias != "format"}
    return stored, {alias: name for alias, name in notes.items() if name in stored and alias not in stored}


def _stored_entry(path: Path, entry: Entry) -> Stored:
    def read(start: int, stop: int) -> torch.Tensor:
        values = torch.empty(stop - start, dtype=entry.dtype)
        return _read_into(values, path, entry.start + start * entry.dtype.itemsize)

    return Stored(entry.shape, "frozen", [Piece(FlatArray(read, entry.dtype), 0, math.prod(entry.shape))])


def _read_into(tensor: torch.Tensor, path: Path, position: int) -> torch.Tensor:
    try:
        with path.open("rb") as file:
            file.seek(position)
            count = file.readinto(as_bytes(tensor))
    except OSError as error:
        raise DamagedCheckpointError(f"Cannot read {path}: {error.strerror}. Restore it from a copy.") from error
    if count != tensor.nbytes:
        raise DamagedCheckpointError(f"{path} was cut short while it was being read. Restore it from a copy.")
    return tensor


def _read_state_dict(path: Path) -> _Content:
    stored: dict[str, Stored] = {}
    ties: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for key, value in _unwrap(load_pickle(path), path).items():
        name = str(key)
        if not isinstance(value, torch.Tensor):
            log.warning("%s in %s is not a tensor and is left out.", name, path)
            continue
        if value.is_meta or value.is_quantized:
            raise UserError(f"{name} in {path} is a meta or quantized tensor. Save the model's plain weights.")
        first_name = first_names.setdefault(memory_identity(value), name)
        if first_name == name:
            stored[name] = stored_whole(value, "frozen")
        else:
            ties[name] = first_name
    return stored, ties


def _unwrap(saved: object, path: Path) -> Mapping[object, object]:
    """Find the state dict in what torch.save has stored: at the top, or under one of the usual keys."""
    if isinstance(saved, Mapping):
        wrapper = next((name for name in _WRAPPERS if isinstance(saved.get(name), Mapping)), None)
        state = saved[wrapper] if wrapper else saved
        if any(isinstance(value, torch.Tensor) for value in state.values()):
            if wrapper and len(saved) > 1:
                others = ", ".join(str(name) for name in saved if name != wrapper)
                log.info("Reading the entry %r of %s, and not %s.", wrapper, path, others)
            return state
    raise UserError(
        f"{path} holds no state dict, neither at the top nor under {', '.join(_WRAPPERS)}. "
        "Save one with torch.save(model.state_dict(), ...)."
    )
