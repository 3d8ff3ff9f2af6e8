"""The names under which ComfyUI's files, and the LoRA files of diffusers, may have a run's tensors.

They are listed from the model's side, since `lora_unet_blocks_0_self_attn_q` does not say which `_` was a dot.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from dstrainer.checkpoint.formats.comfyui_names import MODEL_PREFIXES, ComfyModel, lora_stems, model_of, split_for_diff
from dstrainer.checkpoint.formats.lora_scale import DIFFUSERS_PARTS
from dstrainer.checkpoint.formats.peft_names import LORA_TENSOR, base_name, merged_name
from dstrainer.tensors.keys import split_key, tensor_key

# Beside an adapter_config.json, which diffusion-pipe writes, the names are read with the adapter's name in them.
_ENDINGS = {
    "lora_A": (".lora_A.weight", ".lora_down.weight", ".lora_A.default.weight"),
    "lora_B": (".lora_B.weight", ".lora_up.weight", ".lora_B.default.weight"),
}
_DIFF_ENDINGS = (".diff", ".diff_b")


def live_keys_by_spelling(live_keys: Iterable[str], networks: Mapping[str, nn.Module]) -> dict[str, str]:
    models = {name: _comfy_model(network) for name, network in networks.items()}
    keys = {}
    for key in live_keys:
        network, name = split_key(key)
        for spelling in _spellings(name, models[network]):
            keys[tensor_key(network, spelling)] = key
    return keys


def is_diff(stored_key: str, live_key: str) -> bool:
    """Whether the stored tensor is to be added to the live one."""
    return stored_key.endswith(_DIFF_ENDINGS) and not live_key.endswith(_DIFF_ENDINGS)


def is_unused(key: str, networks: Mapping[str, nn.Module]) -> bool:
    """Whether published files of the network's model hold such a tensor in vain."""
    network, name = split_key(key)
    model = _comfy_model(networks.get(network))
    return model is not None and any(part in name for part in model.unused)


def _comfy_model(network: Any) -> ComfyModel | None:
    if hasattr(type(network), "get_base_model"):
        network = network.get_base_model()
    return model_of([each.__name__ for each in type(network).__mro__])


def _spellings(name: str, model: ComfyModel | None) -> list[str]:
    if found := LORA_TENSOR.fullmatch(name):
        module, part, _, ending = found.groups()
        return _factor_spellings(base_name(module), part, model) if ending == ".weight" else []
    # Where a module is trained as a copy, it is the copy that counts.
    if model is None or ".original_module." in name:
        return []
    renamed = model.renaming.apply(merged_name(name))
    module, ending = split_for_diff(renamed)
    spellings = [stem + ending for stem in lora_stems(module)]
    # A run with a LoRA takes its whole model from the task.
    if name == merged_name(name):
        spellings += [prefix + renamed for prefix in MODEL_PREFIXES]
    return spellings


def _factor_spellings(module: str, part: str, model: ComfyModel | None) -> list[str]:
    stems = [f"{pipeline_part}.{module}" for pipeline_part in DIFFUSERS_PARTS]
    if model:
        stems += lora_stems(model.renaming.apply(module))
    return [stem + ending for stem in stems for ending in _ENDINGS.get(part, ())]
