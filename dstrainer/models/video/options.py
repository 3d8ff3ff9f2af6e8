"""Where a family finds its parts, and how it holds them."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Each field is the task's option of the same name, which describes it. A task need not have them all."""

    model: str
    revision: str | None = None
    variant: str | None = None
    vae: str | None = None
    transformer: str | None = None
    text_encoder: str | None = None
    expert: Literal["high", "low"] | None = None
    other_expert: str | None = None
    text_length: int = 512
    offload_encoders: bool = False
    vae_batch_size: int = 1
    vae_precision: Literal["fp32", "bf16"] = "fp32"
    vae_tile: int | None = None
    quantize: Literal["fp8", "nf4"] | None = None
    quantize_text_encoder: bool = True

    @classmethod
    def of_task(cls, task: Any) -> "ModelOptions":
        return cls(**{each.name: getattr(task, each.name) for each in fields(cls) if hasattr(task, each.name)})

    @cached_property
    def pipeline(self) -> Component:
        pipeline = Component(self.model, "--task.model", revision=self.revision, variant=self.variant)
        if pipeline.local_file():
            raise UserError(
                f"{pipeline} is a single file. Give it as --task.transformer, and as --task.model the folder or hub "
                "name of the model that it comes from, which has the tokenizer."
            )
        return pipeline

    def part(self, name: Literal["vae", "transformer", "text_encoder"]) -> Component:
        """That part of a pipeline in diffusers' layout, or what the option of its name gives in its place."""
        location = getattr(self, name)
        source = Component(location, f"--task.{name}", variant=self.variant) if location else self.pipeline
        return source.part_or_whole(name)
