"""How Cosmos-Predict2's transformer is fed.

Its pipelines work on x + sigma noise, and precondition with t = sigma / (1 + sigma): the input is scaled by 1 - t, and
the clean latents are that input less t times the output. So the input is x_t, and the output is the velocity.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.video.family import Denoiser

# The default of diffusers' Video2World pipeline.
_GIVEN_SIGMA = 1e-4
_GIVEN_TIME = _GIVEN_SIGMA / (1 + _GIVEN_SIGMA)


@dataclass
class CosmosDenoiser(Denoiser):
    files: Component
    # The latent frames that a clip of full length is given.
    given: int
    _: KW_ONLY
    is_video2world: bool

    def load(self, context: BuildContext, quantize: str | None) -> tuple[nn.Module, list[nn.Module]]:
        from diffusers import CosmosTransformer3DModel

        model = load_diffusers(CosmosTransformer3DModel, self.files, context, quantize=quantize)
        # diffusers would resize the padding mask with torchvision, which is not among our dependencies, so `velocity`
        # joins the mask. The forward pass reads this attribute. The config's item, which is exported, stays as it is.
        vars(model.config)["concat_padding_mask"] = False
        return model, []

    def given_frames(self, latent_frames: int) -> int:
        # A short clip keeps its last frame to learn, and so an image is learned from its text.
        return min(self.given, latent_frames - 1)

    def velocity(
        self, transformer: Any, inputs: Mapping[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor
    ) -> Tensor:
        self._check_size(x_t)
        latent_frames = x_t.shape[2]
        given = self.given_frames(latent_frames)
        is_given = (torch.arange(latent_frames, device=x_t.device) < given).view(1, 1, -1, 1, 1)
        if given:
            # The VAE is causal, so these latents show nothing of the later frames.
            x_t = torch.where(is_given, inputs["latents"], x_t)
            t = torch.where(is_given, _GIVEN_TIME, t.view(-1, 1, 1, 1, 1))
        zeros = torch.zeros_like(x_t[:, :1])
        channels = [x_t]
        if self.is_video2world:
            channels.append(zeros + is_given)
        if self.files.config["concat_padding_mask"]:
            # Clips are cropped, and never padded.
            channels.append(zeros)
        dtype = transformer.time_embed.norm.weight.dtype
        return transformer(
            hidden_states=torch.cat(channels, dim=1).to(dtype),
            timestep=t.float(),
            encoder_hidden_states=prompt.to(dtype),
            # A rate would scale the rotary positions, which neither NVIDIA nor ComfyUI does.
            fps=None,
            return_dict=False,
        )[0].float()

    def _check_size(self, latents: Tensor) -> None:
        """The three axes share one table of rotary positions."""
        config = self.files.config
        patch = config["patch_size"]
        positions = max(size // side for size, side in zip(config["max_size"], patch, strict=True))
        needed = max(size // side for size, side in zip(latents.shape[2:], patch, strict=True))
        if needed > positions:
            raise UserError(
                f"{self.files} has positions for {positions} patches along an axis, and a clip has {needed}. "
                "Lower --task.num_frames, --task.height or --task.width."
            )
