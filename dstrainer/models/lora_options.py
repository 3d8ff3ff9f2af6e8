"""The options of a LoRA adapter. The command line imports this, so it does not import torch."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Lora:
    """Train a LoRA adapter in place of the weights; needs the `lora` extra.

    Args:
        rank: The adapter's rank; 0 trains every weight instead.
        alpha: The adapter is scaled by alpha / rank; twice the rank by default.
        dropout: Dropout on the adapter's input.
        target_modules: Names of the modules or fused experts to adapt; by default every linear layer but the head.
        modules_to_save: Names of modules to train in full beside the adapter, such as `[lm_head]`.
    """

    rank: int = 0
    alpha: float | None = None
    dropout: float = 0.0
    target_modules: list[str] = field(default_factory=list)
    modules_to_save: list[str] = field(default_factory=list)
