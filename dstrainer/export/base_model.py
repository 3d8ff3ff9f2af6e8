"""Take the frozen tensors that a LoRA's checkpoint lacks from --base_model. A QLoRA stores no quantized weight."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.conversion.naming import Naming
from dstrainer.checkpoint.formats.hf_files import CONFIG, json_bytes, parse_object
from dstrainer.checkpoint.formats.peft_names import COPIED_TENSOR, LORA_TENSOR, PREFIX, base_name, merged_name
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.saved_naming import skeleton_of
from dstrainer.export.select_networks import Network
from dstrainer.export.wan_base import check_against_task, has_wan_ai_names, translated_tensors
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import DEFAULT_NETWORK, split_key, tensor_key

# No network of a task can have this name.
_BASE_NETWORK = ""
_QUANTIZATION = "quantization_config"
_COMPARED_ELEMENTS = 4096


def with_base_model(network: Network, folder: Path) -> Network:
    """The network with every tensor of its model. Its own tensors and files come before the base model's."""
    base = open_weights(folder) if folder.exists() else None
    if base and has_wan_ai_names(base):
        loaded = translated_tensors(network, base)
        state = _on_meta_device(loaded)
        _check_same_model(network, loaded, state, folder)
        return _with_lacking_tensors(network, base, loaded, state)
    assets = base.assets(DEFAULT_NETWORK) if base and folder.is_dir() else {}
    if base is None or CONFIG not in assets:
        raise UserError(f"--base_model {folder} is not a folder with a model's weights and {CONFIG}. Name one that is.")
    config = parse_object(assets[CONFIG], folder / CONFIG)
    if _QUANTIZATION in config:
        raise UserError(f"--base_model {folder} is quantized. Name the model's 16- or 32-bit weights.")
    check_against_task(network, folder)
    if CONFIG in network.assets:
        assets = {CONFIG: json_bytes({name: value for name, value in network.config.items() if name != _QUANTIZATION})}
        assets = network.assets | assets
    else:
        assets |= network.assets
    completed = replace(network, assets=assets, file_names=base.file_names(DEFAULT_NETWORK))
    loaded, state = _as_in_memory(completed, base)
    _check_same_model(network, loaded, state, folder)
    return _with_lacking_tensors(completed, base, loaded, state)


def _on_meta_device(tensors: dict[str, LazyTensor]) -> dict[str, torch.Tensor]:
    return {name: torch.empty(tensor.shape, device="meta") for name, tensor in tensors.items()}


def _as_in_memory(network: Network, base: Source) -> tuple[dict[str, LazyTensor], dict[str, torch.Tensor]]:
    """The base's tensors under their names in memory, and the model's state dict on the meta device."""
    stored = {split_key(key)[1]: LazyTensor.in_source(base, key) for key in base.tensors}
    if "_diffusers_version" in network.config:
        # diffusers saves a model as it is in memory.
        return stored, _on_meta_device(stored)
    skeleton = skeleton_of(network)
    if skeleton is None:
        raise UserError(
            f"--base_model {base.path} is not a model of transformers' own, or of diffusers. Merge the adapter with "
            "peft."
        )
    return Naming(skeleton).loaded(stored), skeleton.state_dict(keep_vars=True)


def _check_same_model(
    network: Network, loaded: dict[str, LazyTensor], state: dict[str, torch.Tensor], folder: Path
) -> None:
    """Refuse a base whose tensors are not the frozen ones that the source does hold."""
    shapes = {name: tensor.shape for name, tensor in state.items()}
    knows_roles = any(network.info(name).role == "trained" for name in network.keys)
    for name, key in network.keys.items():
        own = LazyTensor.in_source(network.source, key)
        plain = merged_name(name)
        must_fit = COPIED_TENSOR.fullmatch(name) or CONFIG not in network.assets
        if must_fit and shapes.get(plain, own.shape) != own.shape:
            raise UserError(
                f"{network.source.path} has {plain} in another shape than its {CONFIG} says, as after adding tokens or "
                "channels. Export the run's checkpoint, which has the trained model's config."
            )
        if knows_roles and network.info(name).role == "frozen" and plain in loaded and _differ(own, loaded[plain]):
            raise UserError(
                f"--base_model {folder} is not the model that {network.source.path} was trained on: its {plain} has "
                "other values. Name that model."
            )


def _differ(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether they begin with values that differ by more than a rounding to 16 bits."""
    count = min(_COMPARED_ELEMENTS, first.numel, second.numel)
    return not torch.allclose(first.read(0, count).float(), second.read(0, count).float(), rtol=2**-7, atol=1e-7)


def _with_lacking_tensors(
    network: Network, base: Source, loaded: dict[str, LazyTensor], state: dict[str, torch.Tensor]
) -> Network:
    present = set(map(base_name, network.keys))
    adapted = {base_name(match[1] + ".") for match in map(LORA_TENSOR.fullmatch, network.keys) if match}
    names_by_tensor: dict[Any, list[str]] = {}
    for name, tensor in state.items():
        names_by_tensor.setdefault(tensor, []).append(name)
    keys = dict(network.keys)
    added = {}
    for tensor, names in names_by_tensor.items():
        lacking = [name for name in names if name not in present]
        found = [name for name in names if name in loaded and loaded[name].shape == tensor.shape]
        if lacking and not found:
            raise UserError(
                f"--base_model {base.path} has no {lacking[0]} of shape {tuple(tensor.shape)}, which "
                f"{network.source.path} lacks. Name the model that it was trained on."
            )
        for name in lacking:
            key = tensor_key(_BASE_NETWORK, found[0])
            added[key] = loaded[found[0]]
            # A tensor of the model itself has no module's name.
            module, dot, own = name.rpartition(".")
            wrapper = ".base_layer" if f"{module}." in adapted else ""
            keys[f"{PREFIX}{module}{wrapper}{dot}{own}"] = key
    infos = {key: TensorInfo(tensor.shape, tensor.dtype, "frozen") for key, tensor in added.items()}
    own_source = network.source
    source = _Completed(
        path=own_source.path,
        format=own_source.format,
        tensors=own_source.tensors | infos,
        own=own_source,
        base=base,
        added=added,
    )
    return replace(network, source=source, keys=keys)


@dataclass(kw_only=True)
class _Completed(Source):
    own: Source
    base: Source
    added: dict[str, LazyTensor]

    def read(self, key: str, start: int, stop: int, *, ema: bool = False) -> torch.Tensor:
        if key in self.added:
            return self.added[key].read(start, stop)
        return self.own.read(key, start, stop, ema=ema)

    def files(self) -> list[Path]:
        return self.own.files() + self.base.files()

    def verify(self) -> None:
        self.own.verify()
        self.base.verify()
