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
from dstrainer.models.wan.vae_files import CHANNELS_2_2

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
        pipeline = self.options.pipeline
        if self.options.transformer or not pipeline.has(PIPELINE_INDEX):
            # Only diffusers' pipelines state it. The 5B is the one model on this VAE.
            return self.vae.channels == CHANNELS_2_2
        return bool(pipeline.read_json(PIPELINE_INDEX).get("expand_timesteps"))

    @property
    def _has_mask(self) -> bool:
        """Whether frames are shown through a mask and a latent on further channels."""
        return self.conditioning.kind not in ("text", "control") and not self._replaces_first_latent

    @property
    def _shows_last_frame(self) -> bool:
        return self.conditioning.kind == "first_last_frame"

    def _shown_frames(self, num_frames: int) -> Tensor:
        """Which of a clip's frames the model is shown. Never all: a still image is learned from its text."""
        leading = self.conditioning.frames if self.conditioning.kind == "leading_frames" else 1
        shown = torch.arange(num_frames) < min(leading, num_frames - 1)
        if self._shows_last_frame and num_frames > 1:
            shown[-1] = True
        return shown

    @property
    def input_channels(self) -> int:
        """The noisy latents' channels, and those of the mask and the condition."""
        vae = self.vae
        if self._has_mask:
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
        needed = self.input_channels
        if stored not in (self.vae.channels, needed) or (self._image_encoder and not self._has_mask):
            raise UserError(
                f"{self.files} takes {stored} channels, and --task.conditioning {self.conditioning.kind} gives "
                f"{needed}. Choose the conditioning that it was trained with."
            )
        if self._image_encoder and bool(self.files.config.get("pos_embed_seq_len")) != self._shows_last_frame:
            own = "first_frame" if self._shows_last_frame else "first_last_frame"
            raise UserError(f"{self.files} takes CLIP's features for --task.conditioning {own}. Choose that.")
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
        if self._has_mask:
            shown = self._shown_frames(len(clip.positions))
            how = "first and last" if shown[-1] else int(shown.sum())
            conditions["condition"] = encoders.latents_of(clip, shown=shown[:, None, None], how=how)
        if self._image_encoder:
            conditions |= self._image_features(clip, encoders)
        return conditions

    def _image_features(self, clip: Clip, encoders: CachedEncoders) -> dict[str, Any]:
        if len(clip.positions) == 1:
            return dict.fromkeys(self._image_names, encoders.cached_or_pending("image", "grey", _grey_image))
        features = {"image": encoders.cached_or_pending("image", clip.key(), lambda: clip.pixels()[:, 0])}
        if self._shows_last_frame:
            key = (clip.key(), "last")
            features["last_image"] = encoders.cached_or_pending("image", key, lambda: clip.pixels()[:, -1])
        return features

    @property
    def _image_names(self) -> list[str]:
        """The inputs that hold CLIP's features."""
        return ["image", "last_image"] if self._shows_last_frame else ["image"]

    def zero_conditions(self, latents: Tensor) -> dict[str, Tensor]:
        conditions = {}
        if self._has_mask or self.conditioning.kind == "control":
            conditions["condition"] = torch.zeros_like(latents)
        if self._image_encoder:
            conditions |= dict.fromkeys(self._image_names, torch.zeros(self._image_encoder.feature_shape))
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
        if "condition" in inputs:
            channels.append(self.condition_channels(inputs["condition"]))
        images = None
        if self._image_encoder:
            # The transformer joins each two neighbours in the batch to one sample's first and last image.
            images = torch.stack([inputs[name] for name in self._image_names], dim=1).flatten(0, 1)
        return _predict(transformer, torch.cat(channels, dim=1), t, prompt, images)

    def condition_channels(self, condition: Tensor) -> Tensor:
        """What follows the noisy latents' channels: the mask, if there is one, and the condition's latents."""
        return torch.cat([self._frame_mask(condition), condition], dim=1) if self._has_mask else condition

    def _frame_mask(self, latents: Tensor) -> Tensor:
        """Mark the shown frames, with one channel for each frame of a latent frame. The first holds only frame 0."""
        stride = self.vae.temporal_stride
        batch_size, _, latent_frames, height, width = latents.shape
        shown = self._shown_frames(stride * (latent_frames - 1) + 1)
        by_channel = torch.cat([shown[:1].repeat(stride - 1), shown]).view(-1, stride).T
        mask = by_channel.to(latents.device, torch.float32)
        return mask[None, :, :, None, None].expand(batch_size, -1, -1, height, width)


def _grey_image() -> Tensor:
    """What CLIP sees where no frame is shown. The VAE sees the same."""
    return torch.full((3, 16, 16), 128, dtype=torch.uint8)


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
