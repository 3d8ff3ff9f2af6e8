"""A task that trains Wan's transformer."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.errors import UserError
from dstrainer.models.lora import with_lora
from dstrainer.models.lora_options import Lora
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.wan.encoders import FrozenEncoder, TextEncoder, pad_prompts
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.latent_base import LatentTask

_DEFAULT_LORA_TARGETS = r"blocks\.\d+\.(attn[12]\.(to_[qkv]|to_out\.0)|ffn\.net\.(0\.proj|2))"


@dataclass(kw_only=True)
class WanTask(LatentTask):
    """A task on clips and their captions.

    Args:
        shift: Times are s u / (1 + (s - 1) u) for this s.
        times: The distribution of u.
        prompt_dropout: The share of training samples that get the empty prompt.
        text_length: Tokens of a prompt. Wan was trained with 512.
        lora: LoRA, by default on the attention and feed-forward layers.
    """

    shift: float = 5.0
    times: Literal["logit_normal", "uniform"] = "logit_normal"
    prompt_dropout: float = 0.1
    text_length: int = 512
    lora: Lora = field(default_factory=Lora)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("shift text_length")
        self.require_within(0, 1, "prompt_dropout")
        self._fixed_prompts: dict[str, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the encoded prompts: a loader worker must not get tensors on the device."""
        return vars(self) | {"_fixed_prompts": {}}

    @cached_property
    def transformer(self) -> Component:
        index = self.pipeline.read_json(PIPELINE_INDEX) if self.pipeline.has(PIPELINE_INDEX) else {}
        # A pipeline without the second one may still list it, as [null, null].
        if any(index.get("transformer_2") or ()):
            raise UserError(f"{self.pipeline} has two transformers, as Wan 2.2 A14B does. Give a pipeline with one.")
        component = self.pipeline.part("transformer")
        config = component.config_of("WanTransformer3DModel")
        channels = self.autoencoder.channels
        if (config.get("out_channels") or config["in_channels"]) != channels:
            raise UserError(f"{component} does not work on the {channels} channels of {self.autoencoder.component}.")
        return component

    @property
    def side_multiple(self) -> int:
        return self.autoencoder.spatial_stride * max(self.transformer.config["patch_size"][1:])

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        text = TextEncoder(self.pipeline, offload=self.offload_encoders, length=self.text_length)
        return super().make_encoders() | {"text": text}

    def prompt_of(self, text: str) -> Any:
        """The prompt's cached or pending embedding."""
        return self.latent_encoding.cached_or_pending("text", text, lambda: text)

    def zero_prompt(self) -> Tensor:
        return torch.zeros(self.text_length, self.transformer.config["text_dim"])

    def stacked(self, name: str, values: list[Tensor]) -> Tensor:
        return pad_prompts(values, self.text_length) if name.endswith("prompt") else super().stacked(name, values)

    def fixed_prompt(self, text: str, count: int) -> Tensor:
        """A batch of `count` copies of a prompt's embedding, which is computed only once."""
        if self.device.type == "meta":
            return self.zero_prompt().expand(count, -1, -1)
        if text not in self._fixed_prompts:
            embeddings = self.latent_encoding.resolve([self.prompt_of(text)], self.device)
            self._fixed_prompts[text] = self.stacked("prompt", embeddings)
        return self._fixed_prompts[text].expand(count, -1, -1)

    def encode_constants(self) -> None:
        for text in ("", self.samples.negative_prompt, *self.samples.prompts):
            self.fixed_prompt(text, 1)

    def dropped(self, seeds: list[int]) -> list[bool]:
        """Whether each sample's prompt is dropped."""
        share = self.prompt_dropout if self.step.training else 0.0
        return [flow_matching.seeded_rng(seed, "prompt dropout").random() < share for seed in seeds]

    def with_dropout(self, prompts: Tensor, seeds: list[int]) -> Tensor:
        """Replace the dropped prompts with the empty one."""
        dropped = self.dropped(seeds)
        if not any(dropped):
            return prompts
        mask = torch.tensor(dropped, device=prompts.device)[:, None, None]
        return torch.where(mask, self.fixed_prompt("", 1), prompts)

    def draw_times(self, seeds: list[int], purpose: str = "time") -> Tensor:
        return flow_matching.draw_times(seeds, self.device, shift=self.shift, distribution=self.times, purpose=purpose)

    def adapted(self, network: nn.Module, context: BuildContext, *trained_in_full: nn.Module) -> nn.Module:
        """Add the LoRA adapter, if there is one. The modules in `trained_in_full` stay trainable beside it."""
        network = with_lora(network, self.lora, context.seed, task_type=None, default_targets=_DEFAULT_LORA_TARGETS)
        for module in trained_in_full:
            module.requires_grad_(True)
        return network

    def identity(self) -> dict[str, Any]:
        return super().identity() | {
            "model": self.transformer.digest,
            "lora": {"rank": self.lora.rank, "alpha": self.lora.alpha},
        }
