"""Flow matching on Wan."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.data.video.clip_sampler import Clip
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.errors import UserError, require
from dstrainer.models.pretrained_files import PIPELINE_INDEX
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.wan.encoders import FrozenEncoder, ImageEncoder
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, Networks
from dstrainer.tasks.video.text_conditioned_base import WanTask

_SAMPLING_STEPS = 30


@dataclass(kw_only=True)
class VideoFlow(WanTask):
    """Fine-tune Wan by flow matching.

    Args:
        conditioning: What the model is given beside the prompt. New input channels start at zero.
        leading_frames: For `leading_frames`, how many.
        control_column: For `control`, the manifest's column of control videos; by default `control` or `depth`.
    """

    num_frames: int = 49
    height: int = 480
    width: int = 832
    conditioning: Literal["text", "first_frame", "leading_frames", "control"] = "text"
    leading_frames: int = 5
    control_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.conditioning == "leading_frames":
            self.require_within(1, self.num_frames - 1, "leading_frames")

    @cached_property
    def _replaces_first_latent(self) -> bool:
        """Whether the first frame's clean latent stands in for its noisy one, as in Wan 2.2 5B."""
        if self.conditioning != "first_frame":
            return False
        return bool(self.pipeline.read_json(PIPELINE_INDEX).get("expand_timesteps"))

    @property
    def _masked_frames(self) -> int:
        """The number of frames that are shown through a mask and a latent on further channels."""
        if self.conditioning == "leading_frames":
            return self.leading_frames
        if self.conditioning == "first_frame" and not self._replaces_first_latent:
            return 1
        return 0

    @property
    def _input_channels(self) -> int:
        """The noisy latents' channels, and those of the mask and the condition."""
        vae = self.autoencoder
        if self._masked_frames:
            return vae.channels + vae.temporal_stride + vae.channels
        if self.conditioning == "control":
            return 2 * vae.channels
        return vae.channels

    @property
    def _takes_image(self) -> bool:
        return bool(self.transformer.config.get("image_dim"))

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        image = {"image": ImageEncoder(self.pipeline, offload=self.offload_encoders)} if self._takes_image else {}
        return super().make_encoders() | image

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from diffusers import WanTransformer3DModel

        latent_channels = self.autoencoder.channels
        stored = self.transformer.config["in_channels"]
        needed = self._input_channels
        if stored not in (latent_channels, needed) or (self._takes_image and not self._masked_frames):
            raise UserError(
                f"{self.transformer} takes {stored} channels, and --task.conditioning {self.conditioning} gives "
                f"{needed}. Choose the conditioning that it was trained with."
            )
        require(not self._takes_image or self.text_length == 512, "task.text_length", self.text_length, "512 with CLIP")
        changes = {"in_channels": needed, "out_channels": latent_channels}
        model = load_diffusers(
            WanTransformer3DModel, self.transformer, context, changes=changes, widened=["patch_embedding.weight"]
        )
        trained_in_full = [model.patch_embedding] if stored < needed else []
        return {"transformer": self.adapted(model, context, *trained_in_full)}

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.conditioning != "control":
            return super().read_part(data_set, path)
        names = [self.control_column.lower()] if self.control_column else ["control", "depth"]
        rows = read_rows(path, partners=names, encoding=self.encoding)
        for name in names:
            if any(name in row.files for row in rows):
                return [Part(path, rows, data_set.weight, ("video", name))]
        raise UserError(f"{path} has no column {' or '.join(names)} of control videos. See --task.control_column.")

    def prepare(self, clip: Clip) -> dict[str, Any]:
        sample = {"latents": self.latents_of(clip), "prompt": self.prompt_of(clip.row.prompt)}
        if self.conditioning == "control":
            sample["condition"] = self.latents_of(clip, list(clip.files)[-1])
        if frames := self._masked_frames:
            shown = (torch.arange(len(clip.positions)) < frames)[:, None, None]
            sample["condition"] = self.latents_of(clip, shown=shown, how=frames)
        if self._takes_image:
            sample["image"] = self.latent_encoding.cached_or_pending("image", clip.key(), lambda: clip.pixels()[:, 0])
        return sample

    def largest_batch(self, size: int) -> Batch:
        sample = {"seed": 0, "latents": self.zero_latents(), "prompt": self.zero_prompt()}
        if self._masked_frames or self.conditioning == "control":
            sample["condition"] = self.zero_latents()
        image_encoder = self.latent_encoding.encoders.get("image")
        if isinstance(image_encoder, ImageEncoder):
            sample["image"] = torch.zeros(image_encoder.feature_shape)
        return self.collate([sample] * size)

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.encoded(batch)
        seeds = batch["seed"]
        x = inputs["latents"]
        t = self.draw_times(seeds)
        noise = flow_matching.draw_noise(seeds, x.shape[1:], self.device)
        x_t = flow_matching.add_noise(x, noise, t)
        velocity = self._velocity(networks, inputs, x_t, t, self.with_dropout(inputs["prompt"], seeds))
        # The frame that is given has nothing to predict. An image is all of that frame, and is learned from its text.
        first = 1 if self._replaces_first_latent and x.shape[2] > 1 else 0
        losses = flow_matching.sample_mse(velocity[:, :, first:], (noise - x)[:, :, first:])
        return Loss(losses.sum(), {"t": t.sum()})

    def _velocity(
        self, networks: Networks, inputs: dict[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor
    ) -> Tensor:
        if self._replaces_first_latent and x_t.shape[2] > 1:
            x_t = torch.cat([inputs["latents"][:, :, :1], x_t[:, :, 1:]], dim=2)
            # That frame is clean, so its time is 0.
            t = t[:, None] * (torch.arange(x_t.shape[2], device=t.device) > 0)
        channels = [x_t]
        if self._masked_frames:
            channels.append(self._frame_mask(x_t))
        if "condition" in inputs:
            channels.append(inputs["condition"])
        transformer = networks["transformer"]
        return flow_matching.predict(transformer, torch.cat(channels, dim=1), t, prompt, inputs.get("image"))

    def _frame_mask(self, latents: Tensor) -> Tensor:
        """Mark the shown frames, with one channel for each frame of a latent frame. The first holds only frame 0."""
        stride = self.autoencoder.temporal_stride
        batch_size, _, latent_frames, height, width = latents.shape
        frames = torch.arange(stride * latent_frames, device=latents.device) - stride + 1
        by_channel = frames.view(-1, stride).T
        is_shown = by_channel < self._masked_frames
        return is_shown.float()[None, :, :, None, None].expand(batch_size, -1, -1, height, width)

    def requested(self, request: Request) -> dict[str, Any]:
        needed = {"first_frame": "image", "leading_frames": "video", "control": "control"}.get(self.conditioning)
        request.check(f"Conditioning on {self.conditioning}", needs=[needed] if needed else [], may_have=["prompt"])
        if needed:
            return self.requested_sample(request, {"video": getattr(request, needed)}, whole=True)
        return {"seed": request.seed, "latents": self.zero_latents(), "prompt": self.prompt_of(request.prompt)}

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        inputs = self.encoded(batch)
        options = self.samples

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            conditional = self._velocity(networks, inputs, x, t, inputs["prompt"])
            if options.guidance == 1:
                return conditional
            unconditional = self._velocity(networks, inputs, x, t, self.fixed_prompt(options.negative_prompt, 1))
            return flow_matching.apply_guidance(conditional, unconditional, options.guidance)

        noise = flow_matching.draw_noise(batch["seed"], inputs["latents"].shape[1:], self.device)
        times = flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        latents = flow_matching.euler(velocity, noise, times)
        if self._replaces_first_latent and latents.shape[2] > 1:
            latents[:, :, :1] = inputs["latents"][:, :, :1]
        return {"video": self.autoencoder.decode(latents)[0]}
