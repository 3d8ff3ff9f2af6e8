"""What a user can choose about an export. The command line imports this, so it does not import torch."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dstrainer.errors import UserError
from dstrainer.utils.sizes import parse_bytes


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The options of `dstrainer export`, which its --help and docs/export.md explain."""

    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    weights: Literal["model", "ema"] = "model"
    network: str | None = None
    strip_prefix: str = ""
    lora: Literal["adapter", "merged", "raw"] = "adapter"
    lora_alpha: float | None = None
    config_from: Path | str | None = None
    base_model: Path | str | None = None
    copy_tied: bool = False
    allow_missing: bool = False
    max_shard_size: str | int = "5GB"
    force: bool = False

    def __post_init__(self) -> None:
        if self.max_shard_bytes < 1:
            raise UserError(f"--max_shard_size {self.max_shard_size} is not a size. Give one like 5GB or 500MiB.")
        if self.lora_alpha is not None and not 0 < self.lora_alpha < math.inf:
            raise UserError(f"--lora_alpha must be a positive number, not {self.lora_alpha}.")
        if self.base_model is not None and self.lora != "merged":
            raise UserError("--base_model applies to --lora merged only. Add that, or leave --base_model out.")

    @property
    def max_shard_bytes(self) -> int:
        return parse_bytes(str(self.max_shard_size))
