"""A family of latent diffusion models: everything that a task needs to know of Wan, Cosmos or another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.data.video.clip_sampler import Clip
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.video.cached_encoding import CachedEncoders
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.vae import Vae

ConditioningKind = Literal["text", "first_frame", "first_last_frame", "leading_frames", "control"]


@dataclass(frozen=True)
class Conditioning:
    """What a model is given beside the prompt."""

    kind: ConditioningKind = "text"
    # For `leading_frames`, how many.
    frames: int = 1


class Denoiser(ABC):
    """How a family's transformer is loaded, fed and read under one conditioning.

    Latents are (B, C, T, H, W). A time is in [0, 1], with x_t = (1 - t) x + t noise.
    """

    @abstractmethod
    def load(self, context: BuildContext, quantize: str | None) -> tuple[nn.Module, list[nn.Module]]:
        """The transformer, and those of its modules that are new, and so are trained in full beside a LoRA."""

    @abstractmethod
    def velocity(
        self, transformer: Any, inputs: Mapping[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor
    ) -> Tensor:
        """The prediction of noise - x, in fp32. `inputs` has the clean `latents`, and the encoded `conditions`."""

    def encoders(self) -> dict[str, FrozenEncoder]:
        """Those that `conditions` uses beside the VAE, by name."""
        return {}

    def conditions(self, clip: Clip, encoders: CachedEncoders) -> dict[str, Any]:
        """A clip's further inputs by name, cached or pending."""
        return {}

    def zero_conditions(self, latents: Tensor) -> dict[str, Tensor]:
        """Tensors of the shapes that `conditions` has for one sample's latents."""
        return {}

    def given_frames(self, latent_frames: int) -> int:
        """How many leading latent frames the model gets clean. They have no loss, and a sample keeps them."""
        return 0


class Family(ABC):
    """Its parts are found on first use, so that a task reads only the files that it needs."""

    name: ClassVar[str]
    # The class in diffusers by which its files are recognised.
    transformer_class: ClassVar[str]
    # A regular expression for the whole names of the modules that a LoRA adapts by default.
    lora_targets: ClassVar[str]
    # Whether some of its models share the times between two transformers.
    may_have_experts: ClassVar[bool] = False

    def __init__(self, options: ModelOptions) -> None:
        if options.expert and not self.may_have_experts:
            raise UserError(f"--task.expert needs Wan 2.2 A14B, and {options.pipeline} is {self.name}. Leave it out.")
        self.options = options

    @cached_property
    def vae(self) -> Vae:
        return Vae(self.options.part("vae"), self.options)

    @cached_property
    def transformer(self) -> Component:
        """The files of the transformer that is trained."""
        component = self.options.part("transformer")
        component.config_of(self.transformer_class)
        return component

    @abstractmethod
    def text_encoder(self) -> FrozenEncoder:
        """It encodes a prompt to (tokens, `text_width`), without padding."""

    @property
    @abstractmethod
    def text_width(self) -> int: ...

    @property
    @abstractmethod
    def side_multiple(self) -> int:
        """What a clip's height and width must be multiples of, for the VAE and the transformer's patches."""

    @abstractmethod
    def denoiser(self, conditioning: Conditioning) -> Denoiser:
        """Raises a UserError for a conditioning that the family does not have."""

    @property
    def time_range(self) -> tuple[float, float] | None:
        """The times for which `transformer` is responsible, if it is one of two experts."""
        return None

    def other_expert(self, conditioning: Conditioning) -> Denoiser | None:
        """The denoiser for the times outside `time_range`, which only samples need."""
        return None

    def check_frames(self, num_frames: int) -> None:  # noqa: B027 (most families take any that the VAE takes)
        """Raise a UserError unless the transformer takes clips of this length."""

    def stack_prompts(self, embeddings: Sequence[Tensor]) -> Tensor:
        """Pad with zeros and stack, to (B, `text_length`, `text_width`)."""
        length = self.options.text_length
        return torch.stack([nn.functional.pad(each.float(), (0, 0, 0, length - len(each))) for each in embeddings])
