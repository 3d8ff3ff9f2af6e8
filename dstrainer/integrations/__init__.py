"""Lean offload and 8-bit optimizer state for scripts of transformers, TRL, accelerate and plain DeepSpeed."""

from dstrainer.integrations.huggingface import use_lean_offload
from dstrainer.integrations.plain_deepspeed import initialize

__all__ = ["initialize", "use_lean_offload"]
