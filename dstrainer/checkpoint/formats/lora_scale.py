"""The factor by which a stored LoRA's product of two matrices counts. Each kind of file says it in its own way."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from dstrainer.checkpoint.formats.comfyui_names import LORA_PREFIX
from dstrainer.checkpoint.formats.hf_files import ADAPTER_CONFIG, parse_object, read_object
from dstrainer.checkpoint.formats.peft_names import LORA_TENSOR, PREFIX, base_name
from dstrainer.checkpoint.formats.safetensors_header import read_header
from dstrainer.checkpoint.source import Source
from dstrainer.errors import UserError
from dstrainer.tensors.keys import split_key

# Where diffusers keeps peft's config in a safetensors file.
METADATA_ENTRY = "lora_adapter_metadata"
# diffusers puts the pipeline's part before each name and each setting.
DIFFUSERS_PARTS = ("transformer", "unet")
_PART = re.compile(rf"^({'|'.join(DIFFUSERS_PARTS)})\.")


def scale_in_config(config: dict[str, Any], target: str, rank: int) -> float:
    """The factor by which peft scales the product for a module or parameter."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = [alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target)]
        alpha = float(matching[0] if matching else config["lora_alpha"])
        if not math.isfinite(alpha):
            raise ValueError(alpha)
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise UserError(f"{ADAPTER_CONFIG} has no valid lora_alpha or alpha_pattern ({error!r}). Repair it.") from error
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def alpha_key(factor_key: str) -> str:
    """Where ComfyUI's files have the alpha that goes with a factor."""
    return factor_key.rpartition(".lora_")[0] + ".alpha"


@dataclass
class StoredScales:
    source: Source
    _configs: dict[tuple[str, bool], dict[str, Any] | None] = field(default_factory=dict)

    def of(self, factor_key: str, rank: int, parameter: str | None = None) -> float | None:
        """The scale that goes with a factor, or None if the source does not tell. `parameter` is for fused experts."""
        if alpha_key(factor_key) in self.source.tensors:
            return self._alpha(alpha_key(factor_key)) / rank
        network, name = split_key(factor_key)
        is_in_memory = LORA_TENSOR.fullmatch(name) is not None and not name.startswith(LORA_PREFIX)
        is_pefts = is_in_memory or name.startswith(PREFIX)
        if (network, is_pefts) not in self._configs:
            self._configs[network, is_pefts] = self._read_config(network, is_pefts)
        config = self._configs[network, is_pefts]
        if config is None:
            # ComfyUI and diffusers take a file without an alpha at a scale of 1. peft has no such rule.
            return None if is_pefts else 1.0
        target = adapted_name(name.rpartition(".lora_")[0], parameter)
        return scale_in_config(config, target if is_pefts else _PART.sub("", target), rank)

    def _alpha(self, key: str) -> float:
        if self.source.tensors[key].numel == 1:
            alpha = float(self.source.read(key, 0, 1).float())
            if math.isfinite(alpha):
                return alpha
        raise UserError(f"{split_key(key)[1]} in {self.source.path} is not one finite number. Repair the file.")

    def _read_config(self, network: str, is_pefts: bool) -> dict[str, Any] | None:
        assets = self.source.assets(network)
        if ADAPTER_CONFIG in assets:
            return parse_object(assets[ADAPTER_CONFIG], f"The {ADAPTER_CONFIG} for {self.source.path}")
        if self.source.format not in ("safetensors", "torch"):
            return None
        file = self.source.files()[-1]
        metadata = read_header(file).metadata if self.source.format == "safetensors" else {}
        if METADATA_ENTRY in metadata:
            settings = parse_object(str(metadata[METADATA_ENTRY]).encode(), f"The {METADATA_ENTRY} of {file}")
            return {_PART.sub("", name): value for name, value in settings.items()}
        beside = file.with_name(ADAPTER_CONFIG)
        return read_object(beside) if is_pefts and beside.is_file() else None


def adapted_name(module: str, parameter: str | None) -> str:
    """What peft's patterns are matched against, for a module that has its name in memory."""
    return base_name(f"{module}.{parameter or ''}").removesuffix(".")
