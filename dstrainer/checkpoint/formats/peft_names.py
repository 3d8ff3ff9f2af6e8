"""Translate between peft's tensor names in memory, which include the adapter's name, and those on disk."""

import re
from typing import Any

PREFIX = "base_model.model."
DEFAULT_ADAPTER = "default"
ADAPTER_STEM = "adapter_model"

# The groups: the adapted module, the adapter's part of it, the adapter's name, and what follows.
LORA_TENSOR = re.compile(
    r"(.+)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)\.([^.]+?)"
    r"(?<!\.weight)(?<!\.bias)(\.weight|\.bias|)"
)
# The groups: the module that is trained as a copy, the adapter's name, and the tensor's name within the module.
COPIED_TENSOR = re.compile(r"(.+)\.modules_to_save\.([^.]+)\.(.+)")
# Found in the name of a LoRA's matrix, in any program's spelling.
ANY_FACTOR = re.compile(r"\.lora_(A|B|down|up|embedding_[AB])\b")

_SAVED_LORA_TENSOR = re.compile(r"(.+\.(?:lora_[AB]|lora_embedding_[AB]|trainable_tokens_delta))(\.weight|\.bias|)")
_MAGNITUDE = ".lora_magnitude_vector"
# GPT-2 and its kin call it wte.
_EMBEDDING = re.compile("embed|wte")
_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")


def saved_name(name: str) -> str:
    """The name in adapter_model.safetensors."""
    if match := LORA_TENSOR.fullmatch(name):
        module, part, _, ending = match.groups()
        name = module + _MAGNITUDE if part in _MAGNITUDE else f"{module}.{part}{ending}"
    elif match := COPIED_TENSOR.fullmatch(name):
        name = f"{match[1]}.{match[3]}"
    return PREFIX + name.removeprefix(PREFIX)


def in_memory_name(name: str, config: dict[str, Any]) -> str:
    """The inverse of `saved_name`."""
    if match := _SAVED_LORA_TENSOR.fullmatch(name):
        return f"{match[1]}.{DEFAULT_ADAPTER}{match[2]}"
    if name.endswith(_MAGNITUDE):
        return f"{name}.{DEFAULT_ADAPTER}.weight"
    copied = list(config.get("modules_to_save") or ())
    if config.get("ensure_weight_tying") and any(_EMBEDDING.search(module) for module in copied):
        copied.append("lm_head")
    for module in copied:
        before, found, after = name.partition(f"{module}.")
        if found:
            return f"{before}{found}modules_to_save.{DEFAULT_ADAPTER}.{after}"
    return name


def base_name(name: str) -> str:
    """The name that a tensor of the base model had before peft wrapped it."""
    return _WRAPPER.sub("", name.removeprefix(PREFIX))


def merged_name(name: str) -> str:
    """As `base_name`, and a trained copy has the name of the tensor that it replaces."""
    return base_name(COPIED_TENSOR.sub(r"\1.\3", name))
