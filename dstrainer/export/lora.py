"""Turn the tensors of a peft model into an adapter in peft's layout, or into the base model with LoRA merged."""

import logging
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, CONFIG, parse_object
from dstrainer.checkpoint.formats.lora_scale import scale_in_config
from dstrainer.checkpoint.formats.peft_names import (
    ADAPTER_STEM,
    COPIED_TENSOR,
    LORA_TENSOR,
    PREFIX,
    base_name,
)
from dstrainer.errors import UserError
from dstrainer.export.lora_delta import LoraDelta
from dstrainer.export.select_networks import Network
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

# With one of these set, the model is not the base plus a scaled product of two matrices in each adapted layer.
VARIANTS = (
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
    "trainable_token_indices",
)
_ADAPTER_PART = re.compile(r"\.lora_|\.token_adapter\.")
# The group is the module, with all but the innermost of its wrappers.
_WRAPPED_TENSOR = re.compile(r"(.+)\.base_layer\.[^.]+")
_USE_RAW = "Pass --lora raw to export the tensors under the names that they have."
_USE_ADAPTER = "Export it with --lora adapter, and merge it with peft."


@dataclass(frozen=True)
class _Layer:
    """The names of an adapted module's tensors."""

    module: str
    a: str
    b: str
    is_embedding: bool
    # The tensors of the module within, which may lie several wrappers deep.
    wrapped: tuple[str, ...]
    # The one that is adapted.
    base: str


def has_adapter(network: Network) -> bool:
    return ADAPTER_CONFIG in network.assets or any(LORA_TENSOR.fullmatch(name) for name in network.keys)


def adapter_config(network: Network, alpha: float | None) -> dict[str, Any]:
    """The adapter's own config, or one that follows from its tensors and `alpha`."""
    config = None
    if ADAPTER_CONFIG in network.assets:
        config = parse_object(network.assets[ADAPTER_CONFIG], f"The {ADAPTER_CONFIG} for {network.source.path}")
        if config.get("peft_type", "LORA") != "LORA":
            raise UserError(
                f"{network.source.path} holds an adapter of type {config['peft_type']}, not LoRA. {_USE_RAW}"
            )
        if alpha not in (None, config.get("lora_alpha")):
            raise UserError(f"--lora_alpha {alpha} contradicts {ADAPTER_CONFIG}. Leave the option out.")
    adapters = sorted({match[3] for match in _matches(network, LORA_TENSOR)})
    if len(adapters) > 1:
        raise UserError(f"{network.source.path} holds several adapters ({abridged(adapters)}). {_USE_RAW}")
    if not _layers(network):
        raise UserError(f"{network.source.path} holds no LoRA layers under peft's names. {_USE_RAW}")
    if config is None and alpha is None:
        raise UserError(
            f"{network.source.path} holds LoRA tensors, but no {ADAPTER_CONFIG} gives their scale. "
            f"Pass --config_from with the adapter's folder, or --lora_alpha. {_USE_RAW}"
        )
    return config or _inferred_config(network, alpha)


def adapter_names(network: Network, config: dict[str, Any]) -> list[str]:
    """The adapter's tensors, and whatever else training may have changed."""
    # Plain weights do not say what was trained, so there the config decides. An adapter's own file is kept whole.
    roles_unknown = all(network.info(name).role == "frozen" for name in network.keys)
    is_adapter_file = any(path.stem == ADAPTER_STEM for path in network.source.files())
    lacks_base = any(not layer.wrapped for layer in _layers(network))
    keep_biases = roles_unknown and config.get("bias", "none") != "none"

    def belongs_to_adapter(name: str) -> bool:
        if LORA_TENSOR.fullmatch(name) or COPIED_TENSOR.fullmatch(name):
            return True
        if ".original_module." in name:
            return False
        return network.info(name).role != "frozen" or (keep_biases and name.endswith(".bias"))

    if is_adapter_file or (roles_unknown and lacks_base):
        kept = list(network.keys)
    else:
        kept = [name for name in network.keys if belongs_to_adapter(name)]
    if len(kept) < len(network.keys):
        left_out = len(network.keys) - len(kept)
        logger.info(
            "Writing the LoRA adapter without the %d frozen tensors of its base. --lora merged has both.", left_out
        )
    return kept


def merged_keys(network: Network, config: dict[str, Any], skeleton: Any) -> tuple[dict[str, str], dict[str, LoraDelta]]:
    """The base model's tensors by their own names, and what to add to the adapted ones. `skeleton` may be None."""
    layers = [_with_adapted_parameter(network, config, layer, skeleton) for layer in _layers(network)]
    _check_mergeable(network, config, layers)
    factors = _factor_names(layers)
    keys = {}
    for name, key in network.keys.items():
        if name not in factors and not COPIED_TENSOR.fullmatch(name):
            keys[base_name(name)] = key
    # The trained copy of a module in `modules_to_save` replaces the original.
    for match in _matches(network, COPIED_TENSOR):
        keys[base_name(f"{match[1]}.{match[3]}")] = network.keys[match[0]]
    fused = [layer for layer in layers if _is_fused(network, config, layer)]
    deltas = {base_name(layer.base): _fused_delta(network, config, layer, skeleton) for layer in fused}
    plain = [layer for layer in layers if base_name(layer.base) not in deltas]
    for layer, transposed in zip(plain, _orientations(network, config, plain), strict=True):
        scale = _scale(config, layer, rank=network.info(layer.a).shape[0])
        deltas[base_name(layer.base)] = LoraDelta(network.keys[layer.a], network.keys[layer.b], scale, transposed)
    return keys, deltas


def _matches(network: Network, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """The match of each tensor name that fits the pattern."""
    matches = map(pattern.fullmatch, network.keys)
    return [match for match in matches if match]


def _factor_names(layers: list[_Layer]) -> set[str]:
    return {layer.a for layer in layers} | {layer.b for layer in layers}


def _layers(network: Network) -> list[_Layer]:
    """The modules that have both LoRA factors."""
    wrapped: dict[str, list[str]] = {}
    for match in _matches(network, _WRAPPED_TENSOR):
        wrapped.setdefault(_unwrapped(match[1]), []).append(match[0])
    layers = []
    for match in _matches(network, LORA_TENSOR):
        module, part, adapter, ending = match.groups()
        partner = f"{module}.{part[:-1]}B.{adapter}{ending}"
        if part.endswith("_A") and partner in network.keys:
            own = tuple(wrapped.get(_unwrapped(module), ()))
            layers.append(_Layer(module, match[0], partner, "embedding" in part, own, f"{module}.base_layer.weight"))
    return layers


def _unwrapped(module: str) -> str:
    return base_name(f"{module}.").removesuffix(".")


def _is_target_parameter(config: dict[str, Any], name: str) -> bool:
    return any(f".{base_name(name)}".endswith(f".{target}") for target in config.get("target_parameters") or ())


def _with_adapted_parameter(network: Network, config: dict[str, Any], layer: _Layer, skeleton: Any) -> _Layer:
    """Find the layer's tensor among `target_parameters`. peft wraps a module once for each, in the module's order."""
    targets = [name for name in layer.wrapped if _is_target_parameter(config, name)]
    if not targets:
        return layer
    if len(targets) > 1:
        order = [name for name, _ in _module_of(layer, skeleton).named_parameters(recurse=False)]
        by_name = {name.rpartition(".")[2]: name for name in targets}
        targets = [by_name[name] for name in order if name in by_name]
    depth = layer.module.count(".base_layer")
    if depth >= len(targets):
        raise UserError(f"--lora merged: no entry of target_parameters fits {layer.a}. {_USE_ADAPTER}")
    return replace(layer, base=targets[-1 - depth])


def _module_of(layer: _Layer, skeleton: Any) -> Any:
    """The adapted module, for what the tensors do not tell."""
    try:
        return skeleton.get_submodule(_unwrapped(layer.module))
    except AttributeError:
        raise UserError(
            f"--lora merged needs the {CONFIG} of a transformers model that has {_unwrapped(layer.module)}, to tell "
            f"how its parameters are adapted. Pass --config_from with the base model's folder. {_USE_ADAPTER}"
        ) from None


def _is_fused(network: Network, config: dict[str, Any], layer: _Layer) -> bool:
    return _is_target_parameter(config, layer.base) and len(network.info(layer.base).shape) == 3


def _fused_delta(network: Network, config: dict[str, Any], layer: _Layer, skeleton: Any) -> LoraDelta:
    base = network.info(layer.base).shape
    a = network.info(layer.a).shape
    b = network.info(layer.b).shape
    experts = base[0]
    transposed = getattr(_module_of(layer, skeleton), "is_transposed", False)
    outputs, inputs = reversed(base[1:]) if transposed else base[1:]
    rank = a[0] // experts
    if a != (experts * rank, inputs) or b != (outputs, experts * rank):
        raise _misfit(layer, a, b, base)
    return LoraDelta(network.keys[layer.a], network.keys[layer.b], _scale(config, layer, rank), transposed, experts)


def _misfit(layer: _Layer, a: tuple[int, ...], b: tuple[int, ...], base: tuple[int, ...]) -> UserError:
    return UserError(f"--lora merged: the factors {b} and {a} do not make {layer.base} of shape {base}. {_USE_ADAPTER}")


def _inferred_config(network: Network, alpha: float | None) -> dict[str, Any]:
    for layer in _layers(network):
        if layer.wrapped and layer.base not in layer.wrapped:
            raise UserError(
                f"{layer.module} has LoRA on parameters of its own, which only the {ADAPTER_CONFIG} names. "
                f"Pass --config_from with the adapter's folder. {_USE_RAW}"
            )
    ranks = {layer.module.removeprefix(PREFIX): network.info(layer.a).shape[0] for layer in _layers(network)}
    rank = next(iter(ranks.values()))
    copied = {match[1].removeprefix(PREFIX) for match in _matches(network, COPIED_TENSOR)}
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
    for variant in VARIANTS:
        if config.get(variant):
            raise UserError(f"--lora merged: the adapter has {variant}, which cannot be merged exactly. {_USE_ADAPTER}")
    factors = _factor_names(layers)
    others = [name for name in network.keys if name not in factors and _ADAPTER_PART.search(name)]
    if others:
        raise UserError(f"--lora merged: {abridged(others)} cannot be merged exactly. {_USE_ADAPTER}")
    for layer in layers:
        if layer.base not in network.keys:
            raise UserError(
                f"--lora merged needs the base model, but {network.source.path} lacks {layer.base}. Pass --base_model "
                "with the folder of its 16- or 32-bit weights, or export it with --lora adapter and merge it with peft."
            )
        base = network.info(layer.base)
        if not base.dtype.is_floating_point or base.dtype.itemsize < 2:
            raise UserError(f"--lora merged: {layer.base} is quantized. {_USE_ADAPTER}")


def _orientations(network: Network, config: dict[str, Any], layers: list[_Layer]) -> list[bool]:
    """Whether each weight is stored as inputs by outputs, as in embeddings and GPT-2's layers."""
    fits = [_fitting_orientations(network, layer) for layer in layers]
    # peft corrects fan_in_fan_out layer by layer, so the shapes are better evidence than the config.
    evident: set[bool] = set()
    square = []
    for layer, fit in zip(layers, fits, strict=True):
        if len(fit) > 1:
            square.append(layer.base)
        elif _is_linear(network, layer):
            evident |= fit
    if square and len(evident) > 1:
        raise UserError(f"--lora merged cannot tell whether {abridged(square)} is stored transposed. {_USE_ADAPTER}")
    square_is_transposed = bool(config.get("fan_in_fan_out")) or True in evident
    return [square_is_transposed if len(fit) > 1 else True in fit for fit in fits]


def _is_linear(network: Network, layer: _Layer) -> bool:
    return not layer.is_embedding and len(network.info(layer.base).shape) == 2


def _fitting_orientations(network: Network, layer: _Layer) -> set[bool]:
    """The values of `transposed` with which the factors' product has the weight's shape. A square weight has both."""
    base = network.info(layer.base).shape
    a = network.info(layer.a).shape
    b = network.info(layer.b).shape
    product = (*b[:1], *a[1:])
    shapes = {False: product, True: product[::-1]}
    possible = (False, True) if _is_linear(network, layer) else (layer.is_embedding,)
    fits = {transposed for transposed in possible if shapes[transposed] == base}
    if not fits or math.prod(b[1:]) != a[0]:
        raise _misfit(layer, a, b, base)
    return fits


def _scale(config: dict[str, Any], layer: _Layer, rank: int) -> float:
    """The factor by which peft scales a layer's product."""
    target = base_name(layer.base) if _is_target_parameter(config, layer.base) else _unwrapped(layer.module)
    return scale_in_config(config, target, rank)
