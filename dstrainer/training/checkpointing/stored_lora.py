"""Make a stored LoRA compute in a run what it computed where it came from, whatever the run's alpha and rank."""

import logging
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from dstrainer.checkpoint.conversion.lazy import LazyTensor
from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG
from dstrainer.checkpoint.formats.lora_scale import StoredScales, adapted_name, alpha_key, scale_in_config
from dstrainer.checkpoint.formats.peft_names import ANY_FACTOR, LORA_TENSOR
from dstrainer.checkpoint.load.match_names import Match
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key, tensor_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layer:
    """An adapted module of the run for which the source has both factors. `a` and `b` are their live keys."""

    a: str
    b: str
    rank: int
    scale: float
    stored_rank: int
    # None if the source does not tell.
    stored_scale: float | None
    is_fused: bool

    @property
    def is_rescaled(self) -> bool:
        return self.stored_scale is not None and not math.isclose(self.stored_scale, self.scale)

    @property
    def is_padded(self) -> bool:
        # Fused experts interleave the ranks of all experts.
        return self.stored_rank < self.rank and not self.is_fused


class StoredLora:
    """The LoRA layers that a source shares with the run. There may be none."""

    def __init__(
        self,
        source: Source,
        stored_keys: Mapping[str, str],
        live: Mapping[str, TensorInfo],
        networks: Mapping[str, nn.Module],
    ) -> None:
        """`stored_keys` has the source's key for each live key, whether or not their shapes agree."""
        self._source = source
        self._stored_keys = stored_keys
        self._live = live
        self._scales = StoredScales(source)
        layers = [self._layer(key, networks[split_key(key)[0]]) for key in live if key in stored_keys]
        self._layers = [layer for layer in layers if layer]

    def _layer(self, a: str, network: Any) -> _Layer | None:
        """The layer whose first factor has this key."""
        network_name, name = split_key(a)
        found = LORA_TENSOR.fullmatch(name)
        if not found or not found[2].endswith("_A"):
            return None
        module_name, part, adapter, ending = found.groups()
        b = tensor_key(network_name, f"{module_name}.{part[:-1]}B.{adapter}{ending}")
        config = getattr(network, "peft_config", {}).get(adapter)
        stored_shape = self._source.tensors[self._stored_keys[a]].shape
        if config is None or config.peft_type != "LORA" or b not in self._stored_keys or not stored_shape:
            return None
        module = network.get_submodule(module_name)
        parameter = getattr(module, "parameter_name", None)
        rank = module.r[adapter]
        # Fused experts have as many rows as the rank for each expert.
        stored_rank = max(1, rank * stored_shape[0] // self._live[a].shape[0])
        scale = scale_in_config(vars(config), adapted_name(module_name, parameter), rank)
        stored_scale = self._scales.of(self._stored_keys[a], stored_rank, parameter)
        return _Layer(a, b, rank, scale, stored_rank, stored_scale, is_fused=parameter is not None)

    def check_same_scale(self) -> None:
        """For a resume, whose optimizer state would not fit rescaled factors."""
        for layer in self._layers:
            if layer.is_rescaled:
                raise UserError(
                    f"{self._source.path} scales its LoRA by {layer.stored_scale:g}, and this run by {layer.scale:g} "
                    f"(alpha / rank, at {layer.a}). Give the run the same alpha, or take only the weights with "
                    "--init_from, which rescales them."
                )

    def acceptable_tensors(self) -> dict[str, TensorInfo]:
        """The live tensors, with the factors that can be padded at their stored rank."""
        tensors = dict(self._live)
        for layer in self._layers:
            if layer.is_padded:
                for key, rank_dim in ((layer.a, 0), (layer.b, 1)):
                    shape = list(tensors[key].shape)
                    shape[rank_dim] = layer.stored_rank
                    tensors[key] = replace(tensors[key], shape=tuple(shape))
        return tensors

    def excuse(self, match: Match) -> None:
        """A LoRA need not bring its base model, and its alphas are no tensors of the run."""
        adapted = {split_key(layer.a)[0] for layer in self._layers}
        missing = []
        for key in match.mismatches["missing"]:
            if self._live[key].role == "trained" or split_key(key)[0] not in adapted:
                missing.append(key)
        match.mismatches["missing"] = missing
        alphas = {alpha_key(self._stored_keys[layer.a]) for layer in self._layers}
        unexpected = match.mismatches["unexpected"]
        match.mismatches["unexpected"] = [key for key in unexpected if self._stored_keys.get(key) not in alphas]

    def advice(self, match: Match) -> list[str]:
        """What would make a LoRA fit that does not."""
        if not any(map(ANY_FACTOR.search, self._source.tensors)):
            return []
        if not any(map(ANY_FACTOR.search, self._live)):
            return ["It holds a LoRA, and the run has none. Set --task.lora.rank, or merge it into its model first."]
        if not self._layers:
            return [f"Its LoRA is for another model, or is an adapter of peft's without its {ADAPTER_CONFIG}."]
        lines = []
        if any(layer.stored_rank != layer.rank and not layer.is_padded for layer in self._layers):
            highest = max(layer.stored_rank for layer in self._layers)
            lines.append(f"Its LoRA has rank {highest}. Set --task.lora.rank {highest}.")
        if any(map(ANY_FACTOR.search, match.mismatches["missing"] + match.mismatches["unexpected"])):
            lines.append("Its LoRA adapts other modules than the run's. Name them in --task.lora.target_modules.")
        return lines

    def changed_keys(self) -> dict[str, _Layer]:
        """The live tensors that cannot be taken as they are stored."""
        layers = {}
        for layer in self._layers:
            if layer.is_padded:
                layers[layer.a] = layer
            if layer.is_padded or layer.is_rescaled:
                layers[layer.b] = layer
                # peft's lora_bias is scaled with the product.
                layers[layer.b.removesuffix(".weight") + ".bias"] = layer
        return layers

    def read(self, key: str, layer: _Layer, *, ema: bool) -> torch.Tensor:
        """The whole of a changed tensor as the run needs it, flat and in fp32."""
        stored = LazyTensor.in_source(self._source, self._stored_keys[key], ema=ema).whole().float()
        shape = self._live[key].shape
        if key == layer.a:
            values = _fresh_first_factor(key, shape)
        else:
            values = torch.zeros(shape)
            stored = stored * self._ratio(layer)
        values[tuple(map(slice, stored.shape))] = stored
        return values.view(-1)

    def _ratio(self, layer: _Layer) -> float:
        if layer.stored_scale is None or not layer.is_rescaled:
            return 1.0
        if not layer.scale:
            raise UserError(f"At an alpha of 0, the LoRA of {self._source.path} has no effect. Set --task.lora.alpha.")
        return layer.stored_scale / layer.scale

    def announce(self, match: Match) -> None:
        """Log what was done to the layers that were taken."""
        path = self._source.path
        taken = [layer for layer in self._layers if layer.b in match.pairs]
        ratios = sorted(self._ratio(layer) for layer in taken if layer.is_rescaled)
        if ratios:
            span = " to ".join(dict.fromkeys([f"{ratios[0]:g}", f"{ratios[-1]:g}"]))
            logger.info(
                "The LoRA of %s has another alpha / rank than this run. To keep its strength, lora_B is multiplied "
                "by %s in %d layers.",
                path,
                span,
                len(ratios),
            )
        padded = sum(layer.is_padded for layer in taken)
        if padded:
            logger.info(
                "%d layers of %s have a lower rank. The run's further ranks start without effect.", padded, path
            )
        if any(layer.stored_scale is None for layer in taken):
            logger.warning(
                "%s does not say its LoRA's alpha, so it is taken to have this run's alpha / rank. If it had another, "
                "put its %s beside it.",
                path,
                ADAPTER_CONFIG,
            )


def _fresh_first_factor(key: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Values as peft draws them, the same on every rank. Where both factors are zero, neither would ever learn."""
    bound = math.prod(shape[1:]) ** -0.5
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
