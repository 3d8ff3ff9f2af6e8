"""How Wan's transformer takes each conditioning."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext
from dstrainer.data.video.clip_sampler import Clip
from dstrainer.errors import UserError, require
from dstrainer.models.pretrained_files import PIPELINE_INDEX, Component
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.video.cached_encoding import CachedEncoders
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Conditioning, Denoiser
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.video.vae import Vae
from dstrainer.models.wan.encoders import ImageEncoder

# Wan's transformer takes its time on this scale.
_TIMESTEPS = 1000


@dataclass
class WanDenoiser(Denoiser):
    options: ModelOptions
    files: Component
    vae: Vae
    conditioning: Conditioning

    @cached_property
    def _replaces_first_latent(self) -> bool:
        """Whether the first frame's clean latent stands in for its noisy one, as in Wan 2.2 5B."""
        if self.conditioning.kind != "first_frame":
            return False
        return bool(self.options.pipeline.read_json(PIPELINE_INDEX).get("expand_timesteps"))

    @property
    def _masked_frames(self) -> int:
        """The number of frames that are shown through a mask and a latent on further channels."""
        if self.conditioning.kind == "leading_frames":
            return self.conditioning.frames
        if self.conditioning.kind == "first_frame" and not self._replaces_first_latent:
            return 1
        return 0

    @property
    def _input_channels(self) -> int:
        """The noisy latents' channels, and those of the mask and the condition."""
        vae = self.vae
        if self._masked_frames:
            return vae.channels + vae.temporal_stride + vae.channels
        if self.conditioning.kind == "control":
            return 2 * vae.channels
        return vae.channels

    @cached_property
    def _image_encoder(self) -> ImageEncoder | None:
        return ImageEncoder(self.options) if self.files.config.get("image_dim") else None

    def encoders(self) -> dict[str, FrozenEncoder]:
        return {"image": self._image_encoder} if self._image_encoder else {}

    def load(self, context: BuildContext, quantize: str | None) -> tuple[nn.Module, list[nn.Module]]:
        from diffusers import WanTransformer3DModel

        stored = self.files.config["in_channels"]
        needed = self._input_channels
        if stored not in (self.vae.channels, needed) or (self._image_encoder and not self._masked_frames):
            raise UserError(
                f"{self.files} takes {stored} channels, and --task.conditioning {self.conditioning.kind} gives "
                f"{needed}. Choose the conditioning that it was trained with."
            )
        length = self.options.text_length
        require(not self._image_encoder or length == 512, "task.text_length", length, "512 with CLIP")
        changes = {"in_channels": needed, "out_channels": self.vae.channels}
        model = load_diffusers(
            WanTransformer3DModel,
            self.files,
            context,
            changes=changes,
            widened=["patch_embedding.weight"],
            quantize=quantize,
        )
        return model, [model.patch_embedding] if stored < needed else []

    def conditions(self, clip: Clip, encoders: CachedEncoders) -> dict[str, Any]:
        conditions = {}
        if self.conditioning.kind == "control":
            conditions["condition"] = encoders.latents_of(clip, list(clip.files)[-1])
        if frames := self._masked_frames:
            shown = (torch.arange(len(clip.positions)) < frames)[:, None, None]
            conditions["condition"] = encoders.latents_of(clip, shown=shown, how=frames)
        if self._image_encoder:
            conditions["image"] = encoders.cached_or_pending("image", clip.key(), lambda: clip.pixels()[:, 0])
        return conditions

    def zero_conditions(self, latents: Tensor) -> dict[str, Tensor]:
        conditions = {}
        if self._masked_frames or self.conditioning.kind == "control":
            conditions["condition"] = torch.zeros_like(latents)
        if self._image_encoder:
            conditions["image"] = torch.zeros(self._image_encoder.feature_shape)
        return conditions

    def given_frames(self, latent_frames: int) -> int:
        # An image is all of that frame, and is learned from its text.
        return 1 if self._replaces_first_latent and latent_frames > 1 else 0

    def velocity(
        self, transformer: Any, inputs: Mapping[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor
    ) -> Tensor:
        if self.given_frames(x_t.shape[2]):
            x_t = torch.cat([inputs["latents"][:, :, :1], x_t[:, :, 1:]], dim=2)
            # That frame is clean, so its time is 0.
            t = t[:, None] * (torch.arange(x_t.shape[2], device=t.device) > 0)
        channels = [x_t]
        if self._masked_frames:
            channels.append(self._frame_mask(x_t))
        if "condition" in inputs:
            channels.append(inputs["condition"])
        return _predict(transformer, torch.cat(channels, dim=1), t, prompt, inputs.get("image"))

    def _frame_mask(self, latents: Tensor) -> Tensor:
        """Mark the shown frames, with one channel for each frame of a latent frame. The first holds only frame 0."""
        stride = self.vae.temporal_stride
        batch_size, _, latent_frames, height, width = latents.shape
        frames = torch.arange(stride * latent_frames, device=latents.device) - stride + 1
        by_channel = frames.view(-1, stride).T
        is_shown = by_channel < self._masked_frames
        return is_shown.float()[None, :, :, None, None].expand(batch_size, -1, -1, height, width)


def _predict(transformer: Any, x: Tensor, t: Tensor, text: Tensor, image: Tensor | None) -> Tensor:
    """The velocity in fp32. `t` is for each sample, or for each of its frames. `image` holds CLIP's features."""
    dtype = transformer.proj_out.weight.dtype
    if t.dim() == 2:
        _, patch_height, patch_width = transformer.config.patch_size
        tokens_per_frame = (x.shape[3] // patch_height) * (x.shape[4] // patch_width)
        t = t.repeat_interleave(tokens_per_frame, dim=1)
    return transformer(
        hidden_states=x.to(dtype),
        # In bf16, 999 would become 1000.
        timestep=t.float() * _TIMESTEPS,
        encoder_hidden_states=text.to(dtype),
        encoder_hidden_states_image=None if image is None else image.to(dtype),
        return_dict=False,
    )[0].float()
