"""Decide what a network's folder will hold, before anything is written."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, CONFIG, json_bytes, parse_object
from dstrainer.checkpoint.formats.peft_names import ADAPTER_STEM, PREFIX, base_name
from dstrainer.errors import UserError
from dstrainer.export.lora import Update, adapter_config, adapter_keys, has_adapter, merged_keys
from dstrainer.export.options import ExportOptions
from dstrainer.export.select_networks import Network
from dstrainer.utils.text import abridged

log = logging.getLogger(__name__)

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_TIE = "tie_word_embeddings"


@dataclass(frozen=True)
class Recipe:
    """How to make one tensor of the output."""

    key: str
    update: Update | None = None


@dataclass(frozen=True)
class Plan:
    # The name of the weights' file, up to its shard number.
    stem: str
    tensors: dict[str, Recipe]
    files: dict[str, bytes]
    # From each name that is left out to the one that holds its tensor.
    ties: dict[str, str] = field(default_factory=dict)
    # peft reads no index.
    can_shard: bool = True
    # Files that this model is of no use without.
    needs: list[Path] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    # The same weights for another loader.
    twin: "Plan | None" = None


def plan_network(network: Network, options: ExportOptions) -> Plan:
    if options.lora == "raw" or not has_adapter(network):
        return _plan_model(network, options, network.keys, {}, untied=False)
    config = adapter_config(network, options.lora_alpha)
    if options.lora == "adapter":
        return _plan_adapter(network, config)
    keys, updates = merged_keys(network, config)
    return _plan_model(network, options, keys, updates, untied=_breaks_a_tie(network, keys, updates))


def _plan_adapter(network: Network, config: dict[str, Any]) -> Plan:
    tensors = {name: Recipe(key) for name, key in adapter_keys(network, config).items()}
    files = {name: data for name, data in network.assets.items() if name not in (CONFIG, "generation_config.json")}
    files[ADAPTER_CONFIG] = json_bytes(config | {"inference_mode": True})
    base = config.get("base_model_name_or_path")
    files_of_base = Path(base).glob("*model*") if base and isinstance(base, str) else []
    needs = [path for path in files_of_base if path.suffix in (".safetensors", ".bin")]
    return Plan(
        ADAPTER_STEM, tensors, files, can_shard=False, needs=needs, twin=_for_diffusers(network, config, tensors)
    )


def _for_diffusers(network: Network, config: dict[str, Any], tensors: dict[str, Recipe]) -> Plan | None:
    """What a pipeline's `load_lora_weights` reads."""
    model = parse_object(network.assets.get(CONFIG, b"{}"), f"The {CONFIG} for {network.source.path}")
    if "_diffusers_version" not in model:
        return None
    if whole := [name.removeprefix(PREFIX) for name in tensors if ".lora_" not in name]:
        log.info(
            "load_lora_weights cannot load %s, trained in full. For diffusers, use --lora merged.", abridged(whole)
        )
        return None
    part = "unet" if "UNet" in str(model.get("_class_name")) else "transformer"
    renamed = {f"{part}.{name.removeprefix(PREFIX)}": recipe for name, recipe in tensors.items()}
    metadata = {"lora_adapter_metadata": json.dumps({f"{part}.{key}": value for key, value in config.items()})}
    return Plan("pytorch_lora_weights", renamed, {}, can_shard=False, metadata=metadata)


def _plan_model(
    network: Network, options: ExportOptions, keys: dict[str, str], updates: dict[str, Update], *, untied: bool
) -> Plan:
    if "__metadata__" in keys:
        raise UserError("safetensors reserves the name __metadata__, which a tensor has. Rename it.")
    files = {name: data for name, data in network.assets.items() if name != ADAPTER_CONFIG}
    config: dict[str, Any] = {}
    if CONFIG in files:
        config = parse_object(files[CONFIG], f"The {CONFIG} for {network.source.path}")
        _update_config(config, DTYPE_NAMES[options.dtype], untied)
        files[CONFIG] = json_bytes(config)
    elif network.source.format != "dstrainer":
        log.info("There is no %s for from_pretrained to read. --config_from takes it from a model's folder.", CONFIG)
    is_diffusers = "_diffusers_version" in config
    tensors = {name: Recipe(key, updates.get(name)) for name, key in keys.items()}
    # A name may be left out only if the loader will tie it again.
    ties = {} if options.copy_tied or is_diffusers or config.get(_TIE) is False else _ties(tensors)
    stored = {name: recipe for name, recipe in tensors.items() if name not in ties}
    return Plan("diffusion_pytorch_model" if is_diffusers else "model", stored, files, ties)


def _ties(tensors: dict[str, Recipe]) -> dict[str, str]:
    holders: dict[Recipe, str] = {}
    # transformers fills an output layer from the embedding.
    for name in sorted(tensors, key=lambda name: "lm_head" in name):
        holders.setdefault(tensors[name], name)
    return {name: holders[recipe] for name, recipe in tensors.items() if holders[recipe] != name}


def _breaks_a_tie(network: Network, keys: dict[str, str], updates: dict[str, Update]) -> bool:
    """Whether the adapter changed one of two tied tensors, as a trained head does."""
    recipes: dict[str, set[Recipe]] = {}
    for name, key in network.keys.items():
        if (plain := base_name(name)) in keys:
            recipes.setdefault(key, set()).add(Recipe(keys[plain], updates.get(plain)))
    return any(len(different) > 1 for different in recipes.values())


def _update_config(config: dict[str, Any], dtype: str, untied: bool) -> None:
    """The config of a model with several parts repeats these settings in each part's own."""
    parts = [config]
    for part in parts:
        parts += [inner for name, inner in part.items() if isinstance(inner, dict) and name != "quantization_config"]
        part.update({name: dtype for name in ("dtype", "torch_dtype") if name in part})
        if untied and (part is config or _TIE in part):
            part[_TIE] = False
    if "model_type" in config and "torch_dtype" not in config:
        config["dtype"] = dtype
