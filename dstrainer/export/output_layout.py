"""Decide what a network's folder will hold, before anything is written."""

import copy
import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, CONFIG, json_bytes
from dstrainer.checkpoint.formats.lora_scale import METADATA_ENTRY
from dstrainer.checkpoint.formats.peft_names import ADAPTER_STEM, PREFIX, base_name, saved_name
from dstrainer.errors import UserError
from dstrainer.export.base_model import with_base_model
from dstrainer.export.lora import adapter_config, adapter_names, has_adapter, merged_keys
from dstrainer.export.lora_delta import LoraDelta
from dstrainer.export.options import ExportOptions
from dstrainer.export.saved_naming import as_saved, skeleton_of
from dstrainer.export.select_networks import Network
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_TIE_SETTING = "tie_word_embeddings"


@dataclass(frozen=True)
class Recipe:
    """How to make one tensor of the output: the source's tensor `key`, plus a LoRA product if that is merged."""

    key: str
    delta: LoraDelta | None = None

    def tensor(self, network: Network, options: ExportOptions) -> LazyTensor:
        ema = options.weights == "ema"
        stored = LazyTensor.in_source(network.source, self.key, ema=ema)
        return self.delta.added_to(stored, network.source, ema) if self.delta else stored


@dataclass(frozen=True)
class Plan:
    """One set of safetensors files, and the small files beside them."""

    # The name of the weights' file, up to its shard number.
    stem: str
    tensors: dict[str, LazyTensor]
    files: dict[str, bytes]
    # From each name that is left out to the one that holds its tensor.
    ties: dict[str, str] = field(default_factory=dict)
    # peft reads no index.
    can_shard: bool = True
    # Files that this model is made from, or is of no use without.
    needs: list[Path] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    # The same adapter under the names that diffusers reads.
    for_diffusers: "Plan | None" = None


def plan_network(network: Network, options: ExportOptions) -> Plan:
    """Plan a whole model, an adapter, or a model with its adapter merged, as the network and --lora decide."""
    if options.lora == "raw":
        return _plan_raw(network, options)
    if not has_adapter(network):
        return _plan_model(network, options, skeleton_of(network), network.keys, {}, untied=False)
    config = adapter_config(network, options.lora_alpha)
    if options.lora == "adapter":
        return _plan_adapter(network, options, config)
    if options.base_model is not None:
        network = with_base_model(network, Path(options.base_model).expanduser())
    skeleton = skeleton_of(network)
    keys, deltas = merged_keys(network, config, skeleton)
    return _plan_model(network, options, skeleton, keys, deltas, untied=_breaks_a_tie(network, keys, deltas))


def _plan_raw(network: Network, options: ExportOptions) -> Plan:
    plan = _plan_model(network, options, None, network.keys, {}, untied=False)
    if ADAPTER_CONFIG not in network.assets:
        return plan
    # It tells --init_from the LoRA's alpha. As a file, it would make transformers take the folder for an adapter.
    return replace(plan, metadata={METADATA_ENTRY: network.assets[ADAPTER_CONFIG].decode(errors="replace")})


def _plan_adapter(network: Network, options: ExportOptions, config: dict[str, Any]) -> Plan:
    names = adapter_names(network, config)
    tensors = {saved_name(name): Recipe(network.keys[name]).tensor(network, options) for name in names}
    files = {name: data for name, data in network.assets.items() if name not in (CONFIG, "generation_config.json")}
    files[ADAPTER_CONFIG] = json_bytes(config | {"inference_mode": True})
    return Plan(
        ADAPTER_STEM,
        tensors,
        files,
        can_shard=False,
        needs=_base_weight_files(config),
        for_diffusers=_plan_diffusers_adapter(network, config, tensors),
    )


def _base_weight_files(config: dict[str, Any]) -> list[Path]:
    """The weights of an adapter's base model, if that is a local folder."""
    base = config.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        return []
    return [path for path in Path(base).glob("*model*") if path.suffix in (".safetensors", ".bin")]


def _plan_diffusers_adapter(network: Network, config: dict[str, Any], tensors: dict[str, LazyTensor]) -> Plan | None:
    """The file that a pipeline's `load_lora_weights` reads, or None if it cannot load this adapter."""
    model = network.config
    if "_diffusers_version" not in model:
        return None
    fully_trained = [name for name in tensors if ".lora_" not in name]
    if fully_trained:
        names = abridged([name.removeprefix(PREFIX) for name in fully_trained])
        logger.info("load_lora_weights cannot load %s, trained in full. For diffusers, use --lora merged.", names)
        return None
    part = "unet" if "UNet" in str(model.get("_class_name")) else "transformer"
    renamed = {f"{part}.{name.removeprefix(PREFIX)}": tensor for name, tensor in tensors.items()}
    settings = {f"{part}.{key}": value for key, value in config.items()}
    metadata = {METADATA_ENTRY: json.dumps(settings)}
    return Plan("pytorch_lora_weights", renamed, {}, can_shard=False, metadata=metadata)


def _plan_model(
    network: Network,
    options: ExportOptions,
    skeleton: Any,
    keys: dict[str, str],
    deltas: dict[str, LoraDelta],
    *,
    untied: bool,
) -> Plan:
    if "__metadata__" in keys:
        raise UserError("safetensors reserves the name __metadata__, which a tensor has. Rename it.")
    files = {name: data for name, data in network.assets.items() if name != ADAPTER_CONFIG}
    config = copy.deepcopy(network.config)
    if CONFIG in files:
        _update_config(config, DTYPE_NAMES[options.dtype], untied)
        files[CONFIG] = json_bytes(config)
    elif network.source.format != "dstrainer":
        logger.info("There is no %s for from_pretrained to read. --config_from takes it from a model's folder.", CONFIG)
    is_diffusers = "_diffusers_version" in config
    recipes = {name: Recipe(key, deltas.get(name)) for name, key in keys.items()}
    tensors = {name: recipe.tensor(network, options) for name, recipe in recipes.items()}
    saved = tensors if skeleton is None else as_saved(network, skeleton, tensors)
    # A name may be left out only if the loader will tie it again.
    loader_ties = not is_diffusers and config.get(_TIE_SETTING) is not False
    ties = _ties(recipes, skeleton) if loader_ties and not options.copy_tied else {}
    ties = _renamed_ties(ties, tensors, saved)
    stored = {name: tensor for name, tensor in saved.items() if name not in ties}
    return Plan(
        "diffusion_pytorch_model" if is_diffusers else "model", stored, files, ties, needs=network.source.files()
    )


def _ties(recipes: dict[str, Recipe], skeleton: Any) -> dict[str, str]:
    """From each name that need not be stored to the name that holds the same tensor."""
    holders: dict[Recipe, str] = {}
    # transformers fills these from others, as it does an output layer from the embedding.
    filled = getattr(skeleton, "all_tied_weights_keys", ())
    for name in sorted(recipes, key=lambda name: name in filled or "lm_head" in name):
        holders.setdefault(recipes[name], name)
    return {name: holders[recipe] for name, recipe in recipes.items() if holders[recipe] != name}


def _renamed_ties(ties: dict[str, str], tensors: dict[str, LazyTensor], saved: dict[str, LazyTensor]) -> dict[str, str]:
    """The ties under the saved names. A tensor that saving rearranges has to be stored for itself."""
    saved_names = {tensor: name for name, tensor in saved.items()}
    renamed = {}
    for alias, holder in ties.items():
        if tensors[alias] in saved_names and tensors[holder] in saved_names:
            renamed[saved_names[tensors[alias]]] = saved_names[tensors[holder]]
    return renamed


def _breaks_a_tie(network: Network, keys: dict[str, str], deltas: dict[str, LoraDelta]) -> bool:
    """Whether the adapter changed one of two tied tensors, as a trained head does."""
    recipes: dict[str, set[Recipe]] = {}
    for name, key in network.keys.items():
        plain = base_name(name)
        if plain in keys:
            recipes.setdefault(key, set()).add(Recipe(keys[plain], deltas.get(plain)))
    return any(len(different) > 1 for different in recipes.values())


def _update_config(config: dict[str, Any], dtype: str, untied: bool) -> None:
    """Record the exported dtype in the config, and that the embeddings are no longer tied if that is so."""
    for section in _sections(config):
        for name in ("dtype", "torch_dtype"):
            if name in section:
                section[name] = dtype
        if untied and (section is config or _TIE_SETTING in section):
            section[_TIE_SETTING] = False
    if "model_type" in config and "torch_dtype" not in config:
        config["dtype"] = dtype


def _sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config and those nested in it. A model with several parts repeats its settings in each part's own."""
    sections = [config]
    # The list grows while it is walked, which reaches every depth.
    for section in sections:
        for name, inner in section.items():
            if isinstance(inner, dict) and name != "quantization_config":
                sections.append(inner)
    return sections
