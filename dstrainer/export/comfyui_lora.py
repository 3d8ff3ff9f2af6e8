"""Turn the tensors of a peft model into those of a LoRA for ComfyUI."""

from typing import Any

import torch

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.formats.comfyui_names import LORA_PREFIX, ComfyModel, split_for_diff
from dstrainer.checkpoint.formats.lora_scale import scale_in_config
from dstrainer.checkpoint.formats.peft_names import COPIED_TENSOR, LORA_TENSOR, base_name, merged_name
from dstrainer.errors import UserError
from dstrainer.export.lora import VARIANTS, adapter_config, adapter_names
from dstrainer.export.options import ExportOptions
from dstrainer.export.select_networks import Network


def lora_tensors(network: Network, model: ComfyModel, options: ExportOptions) -> dict[str, LazyTensor]:
    """The scale is multiplied into lora_B, and each alpha is the rank. So a reader that ignores alphas is right too."""
    config = adapter_config(network, options.lora_alpha)
    _check_plain(config)
    ema = options.weights == "ema"
    tensors = {}
    for name in adapter_names(network, config):
        tensor = LazyTensor.in_source(network.source, network.keys[name], ema=ema)
        if found := LORA_TENSOR.fullmatch(name):
            module = base_name(found[1])
            if found[2] not in ("lora_A", "lora_B") or found[4] != ".weight":
                raise UserError(f"A LoRA for ComfyUI has no place for {name}. Try --lora merged.")
            stem = LORA_PREFIX + model.renaming.apply(module)
            if found[2] == "lora_B":
                rank = tensor.shape[1]
                tensor = _scaled(tensor, scale_in_config(config, module, rank))
                # diffusers refuses an alpha outside the blocks. Without one the scale is 1 as well.
                if model.renaming.covers_in_block(module):
                    tensors[f"{stem}.alpha"] = _whole_number(rank)
            tensors[f"{stem}.{found[2]}.weight"] = tensor
        else:
            module, ending = split_for_diff(model.renaming.apply(merged_name(name)))
            tensors[LORA_PREFIX + module + ending] = _difference(tensor, _original(network, name))
    return tensors


def _check_plain(config: dict[str, Any]) -> None:
    for variant in (*VARIANTS, "target_parameters"):
        if config.get(variant):
            raise UserError(f"The adapter has {variant}, which a LoRA for ComfyUI cannot hold. Merge it with peft.")


def _original(network: Network, name: str) -> LazyTensor:
    """What a tensor that was trained in full is in the base model. peft keeps that beside the copy that it trains."""
    original = COPIED_TENSOR.sub(r"\1.original_module.\3", name)
    problem = f"{merged_name(name)} was trained in full, and a LoRA for ComfyUI holds only what is added to the model."
    if original not in network.keys:
        raise UserError(f"{problem} {network.source.path} lacks its old values. Export the run's checkpoint.")
    if original == name or network.info(original).role != "frozen":
        raise UserError(
            f"{problem} Its old values are gone, or had another shape, as when a conditioning adds input channels. "
            "Export the run's checkpoint with --lora merged."
        )
    return LazyTensor.in_source(network.source, network.keys[original])


def _whole_number(value: int) -> LazyTensor:
    """--dtype does not round an integer."""
    return LazyTensor((), torch.int64, lambda start, stop: torch.tensor([value])[start:stop])


def _scaled(tensor: LazyTensor, scale: float) -> LazyTensor:
    return LazyTensor(tensor.shape, torch.float32, lambda start, stop: tensor.read(start, stop).float() * scale)


def _difference(trained: LazyTensor, original: LazyTensor) -> LazyTensor:
    def read(start: int, stop: int) -> torch.Tensor:
        return trained.read(start, stop).float() - original.read(start, stop).float()

    return LazyTensor(trained.shape, torch.float32, read)
