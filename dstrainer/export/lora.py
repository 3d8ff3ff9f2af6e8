"""Turn the tensors of a peft model into an adapter in peft's layout, or into the base model with LoRA merged."""

import logging
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, parse_object
from dstrainer.checkpoint.formats.peft_names import (
    ADAPTER_STEM,
    COPIED_TENSOR,
    LORA_TENSOR,
    PREFIX,
    base_name,
    saved_name,
)
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.export.select_networks import Network
from dstrainer.utils.text import abridged

log = logging.getLogger(__name__)

# With one of these set, the model is not the base plus a scaled product of two matrices in each adapted layer.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_RAW = "Pass --lora raw to export the tensors under the names that they have."
_KEEP_APART = "Export it with --lora adapter, and merge it with peft."


@dataclass(frozen=True)
class Update:
    """What LoRA adds to a weight: `scale` times the product of the tensors with the keys `b` and `a`."""

    a: str
    b: str
    scale: float
    transposed: bool

    def factors(self, source: Source, ema: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product has the weight's rows."""
        a, b = (
            source.read(key, 0, source.tensors[key].numel, ema=ema).float().view(source.tensors[key].shape[0], -1)
            for key in (self.a, self.b)
        )
        return (a.T, b.T) if self.transposed else (b, a)


@dataclass(frozen=True)
class _Layer:
    """The names of an adapted module's tensors."""

    module: str
    a: str
    b: str
    is_embedding: bool

    @property
    def base(self) -> str:
        return f"{self.module}.base_layer.weight"


def has_adapter(network: Network) -> bool:
    return ADAPTER_CONFIG in network.assets or any(LORA_TENSOR.fullmatch(name) for name in network.keys)


def adapter_config(network: Network, alpha: float | None) -> dict[str, Any]:
    """The adapter's own config, or one that follows from its tensors and `alpha`."""
    config = None
    if ADAPTER_CONFIG in network.assets:
        config = parse_object(network.assets[ADAPTER_CONFIG], f"The {ADAPTER_CONFIG} for {network.source.path}")
        if config.get("peft_type", "LORA") != "LORA":
            raise UserError(f"{network.source.path} holds an adapter of type {config['peft_type']}, not LoRA. {_RAW}")
        if alpha not in (None, config.get("lora_alpha")):
            raise UserError(f"--lora_alpha {alpha} contradicts {ADAPTER_CONFIG}. Leave the option out.")
    adapters = sorted({match[3] for name in network.keys if (match := LORA_TENSOR.fullmatch(name))})
    if len(adapters) != 1 or not _layers(network):
        found = f"several adapters ({abridged(adapters)})" if len(adapters) > 1 else "no LoRA layers under peft's names"
        raise UserError(f"{network.source.path} holds {found}. {_RAW}")
    if config is None and alpha is None:
        raise UserError(
            f"{network.source.path} holds LoRA tensors, but no {ADAPTER_CONFIG} gives their scale. "
            f"Pass --config_from with the adapter's folder, or --lora_alpha. {_RAW}"
        )
    return config or _inferred_config(network, alpha)


def adapter_keys(network: Network, config: dict[str, Any]) -> dict[str, str]:
    """The adapter's tensors, and whatever else training may have changed."""
    # Plain weights do not say what was trained, so there the config decides. An adapter's own file is kept whole.
    unknown = all(network.info(name).role == "frozen" for name in network.keys)
    is_adapter_file = any(path.stem == ADAPTER_STEM for path in network.source.files())
    whole = is_adapter_file or (unknown and any(layer.base not in network.keys for layer in _layers(network)))
    biases = unknown and config.get("bias", "none") != "none"
    kept = [
        name
        for name in network.keys
        if whole
        or LORA_TENSOR.fullmatch(name)
        or COPIED_TENSOR.fullmatch(name)
        or (
            ".original_module." not in name
            and (network.info(name).role != "frozen" or (biases and name.endswith(".bias")))
        )
    ]
    if len(kept) < len(network.keys):
        left_out = len(network.keys) - len(kept)
        log.info(
            "Writing the LoRA adapter without the %d frozen tensors of its base. --lora merged has both.", left_out
        )
    return {saved_name(name): network.keys[name] for name in kept}


def merged_keys(network: Network, config: dict[str, Any]) -> tuple[dict[str, str], dict[str, Update]]:
    """The base model's tensors by their own names, and what to add to the adapted ones."""
    layers = _layers(network)
    _check_mergeable(network, config, layers)
    factors = {name for layer in layers for name in (layer.a, layer.b)}
    copies = {name: match for name in network.keys if (match := COPIED_TENSOR.fullmatch(name))}
    keys = {base_name(name): key for name, key in network.keys.items() if name not in factors and name not in copies}
    keys |= {base_name(f"{match[1]}.{match[3]}"): network.keys[name] for name, match in copies.items()}
    updates = {
        base_name(layer.base): Update(
            network.keys[layer.a], network.keys[layer.b], _scale(network, config, layer), transposed
        )
        for layer, transposed in zip(layers, _orientations(network, config, layers), strict=True)
    }
    return keys, updates


def _layers(network: Network) -> list[_Layer]:
    layers = []
    for match in filter(None, map(LORA_TENSOR.fullmatch, network.keys)):
        module, part, adapter, ending = match.groups()
        partner = f"{module}.{part[:-1]}B.{adapter}{ending}"
        if part.endswith("_A") and partner in network.keys:
            layers.append(_Layer(module, match[0], partner, is_embedding="embedding" in part))
    return layers


def _inferred_config(network: Network, alpha: float | None) -> dict[str, Any]:
    ranks = {layer.module.removeprefix(PREFIX): network.info(layer.a).shape[0] for layer in _layers(network)}
    rank = next(iter(ranks.values()))
    copied = {match[1].removeprefix(PREFIX) for name in network.keys if (match := COPIED_TENSOR.fullmatch(name))}
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(ranks),
        "rank_pattern": {re.escape(module): own for module, own in ranks.items() if own != rank},
        "modules_to_save": sorted(copied) or None,
        "use_dora": any(".lora_magnitude_vector." in name for name in network.keys),
        "lora_bias": any(".lora_B." in name and name.endswith(".bias") for name in network.keys),
    }


def _check_mergeable(network: Network, config: dict[str, Any], layers: list[_Layer]) -> None:
    if variant := next((name for name in _VARIANTS if config.get(name)), None):
        raise UserError(f"--lora merged: the adapter has {variant}, which cannot be merged exactly. {_KEEP_APART}")
    factors = {name for layer in layers for name in (layer.a, layer.b)}
    if others := [
        name for name in network.keys if name not in factors and re.search(r"\.lora_|\.token_adapter\.", name)
    ]:
        raise UserError(f"--lora merged: {abridged(others)} cannot be merged exactly. {_KEEP_APART}")
    for layer in layers:
        if layer.base not in network.keys:
            raise UserError(
                f"--lora merged needs the base model, but {network.source.path} lacks {layer.base}. {_KEEP_APART}"
            )
        base = network.info(layer.base)
        if not base.dtype.is_floating_point or base.dtype.itemsize < 2:
            raise UserError(f"--lora merged: {layer.base} is quantized. {_KEEP_APART}")


def _orientations(network: Network, config: dict[str, Any], layers: list[_Layer]) -> list[bool]:
    """Whether each weight is stored as inputs by outputs, as in embeddings and GPT-2's layers."""
    fits = [_fitting_orientations(network, layer) for layer in layers]
    # peft corrects fan_in_fan_out layer by layer, so the shapes are better evidence than the config.
    evident = {
        min(fit) for layer, fit in zip(layers, fits, strict=True) if len(fit) == 1 and _is_linear(network, layer)
    }
    if len(evident) > 1 and (square := [layer.base for layer, fit in zip(layers, fits, strict=True) if len(fit) > 1]):
        raise UserError(f"--lora merged cannot tell whether {abridged(square)} is stored transposed. {_KEEP_APART}")
    default = bool(config.get("fan_in_fan_out")) or True in evident
    return [min(fit) if len(fit) == 1 else default for fit in fits]


def _is_linear(network: Network, layer: _Layer) -> bool:
    return not layer.is_embedding and len(network.info(layer.base).shape) == 2


def _fitting_orientations(network: Network, layer: _Layer) -> set[bool]:
    base, a, b = (network.info(name).shape for name in (layer.base, layer.a, layer.b))
    product = (*b[:1], *a[1:])
    possible = (False, True) if _is_linear(network, layer) else (layer.is_embedding,)
    fits = {transposed for transposed in possible if base == (product[::-1] if transposed else product)}
    if not fits or math.prod(b[1:]) != a[0]:
        raise UserError(
            f"--lora merged: the factors {b} and {a} do not make {layer.base} of shape {base}. {_KEEP_APART}"
        )
    return fits


def _scale(network: Network, config: dict[str, Any], layer: _Layer) -> float:
    module, rank = layer.module.removeprefix(PREFIX), network.info(layer.a).shape[0]
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module)]
        alpha = float(matching[0] if matching else config["lora_alpha"])
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise UserError(f"{ADAPTER_CONFIG} has no valid lora_alpha or alpha_pattern ({error!r}). Repair it.") from error
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
