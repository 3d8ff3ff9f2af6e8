"""The options of a task that trains a family's transformer. The docstring is text of `--task.help`."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.errors import require
from dstrainer.models.lora import with_lora
from dstrainer.models.lora_options import Lora
from dstrainer.models.video.family import Family
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.task import VideoTask


@dataclass(kw_only=True)
class TransformerOptions:
    """The transformer, its prompts and its times.

    Args:
        transformer: Take the transformer from this folder, file or hub name instead.
        text_encoder: Take the text encoder from this folder, file or hub name instead.
        expert: Which of Wan 2.2 A14B's two transformers to train. It sets time_range.
        shift: Times are s u / (1 + (s - 1) u) for this s.
        times: The distribution of u.
        time_range: Train only at times within this range, such as `[0, 0.875]`.
        prompt_dropout: The share of training samples that get the empty prompt.
        text_length: Tokens of a prompt. Wan was trained with 512.
        lora: LoRA, by default on the attention and feed-forward layers.
        quantize: Keep frozen weights in 8 or 4 bits: a transformer under a LoRA, a teacher, and the text encoder.
        quantize_text_encoder: Whether quantize applies to the text encoder.
    """

    transformer: str | None = None
    text_encoder: str | None = None
    expert: Literal["high", "low"] | None = None
    shift: float = 5.0
    times: Literal["logit_normal", "uniform"] = "logit_normal"
    time_range: tuple[float, float] | None = None
    prompt_dropout: float = 0.1
    text_length: int = 512
    lora: Lora = field(default_factory=Lora)
    quantize: Literal["fp8", "nf4"] | None = None
    quantize_text_encoder: bool = True

    @property
    def base_quantization(self) -> str | None:
        """That of a trained transformer, whose own weights are frozen only under a LoRA."""
        return self.quantize if self.lora.rank > 0 else None

    def trained_times(self, family: Family) -> tuple[float, float] | None:
        """`time_range`, which may narrow an expert's own times, or else those."""
        own = family.time_range
        if own is None or self.time_range is None:
            return own or self.time_range
        is_within = own[0] <= self.time_range[0] and self.time_range[1] <= own[1]
        require(is_within, "task.time_range", self.time_range, f"within {list(own)} for --task.expert {self.expert}")
        return self.time_range

    def draw_times(self, family: Family, seeds: list[int], device: torch.device, purpose: str = "time") -> Tensor:
        return flow_matching.draw_times(
            seeds,
            device,
            shift=self.shift,
            distribution=self.times,
            purpose=purpose,
            time_range=self.trained_times(family),
        )

    def adapted(self, family: Family, network: nn.Module, context: BuildContext, *in_full: nn.Module) -> nn.Module:
        """Add the LoRA adapter, if there is one. The modules `in_full` stay trainable beside it."""
        network = with_lora(network, self.lora, context.seed, task_type=None, default_targets=family.lora_targets)
        for module in in_full:
            module.requires_grad_(True)
        return network

    def transformer_identity(self, family: Family) -> dict[str, Any]:
        return {"model": family.transformer.digest, "lora": {"rank": self.lora.rank, "alpha": self.lora.alpha}}


def check_transformer_options(task: VideoTask) -> None:
    task.require_positive("shift text_length")
    task.require_within(0, 1, "prompt_dropout time_range")
