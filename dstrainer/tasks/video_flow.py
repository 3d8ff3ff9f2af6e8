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
        """As Wan 2.2 5B does."""
        return self.conditioning == "first_frame" and bool(
            self.pipeline.read_json(PIPELINE_INDEX).get("expand_timesteps")
        )

    @property
    def _masked_frames(self) -> int:
        """The frames that are shown through a mask and a latent on further channels."""
        shown = {"first_frame": int(not self._replaces_first_latent), "leading_frames": self.leading_frames}
        return shown.get(self.conditioning, 0)

    @property
    def _takes_image(self) -> bool:
        return bool(self.transformer.config.get("image_dim"))

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        image = {"image": ImageEncoder(self.pipeline, offload=self.offload_encoders)} if self._takes_image else {}
        return super().make_encoders() | image

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from diffusers import WanTransformer3DModel

        vae, stored = self.autoencoder, self.transformer.config["in_channels"]
        extra = (
            vae.channels + vae.temporal_stride
            if self._masked_frames
            else vae.channels * (self.conditioning == "control")
        )
        if stored not in (vae.channels, vae.channels + extra) or (self._takes_image and not self._masked_frames):
            raise UserError(
                f"{self.transformer} takes {stored} channels, and --task.conditioning {self.conditioning} gives "
                f"{vae.channels + extra}. Choose the conditioning that it was trained with."
            )
        require(not self._takes_image or self.text_length == 512, "task.text_length", self.text_length, "512 with CLIP")
        changes = {"in_channels": vae.channels + extra, "out_channels": vae.channels}
        model = load_diffusers(
            WanTransformer3DModel, self.transformer, context, changes=changes, widened=["patch_embedding.weight"]
        )
        return {"transformer": self.adapted(model, context, *[model.patch_embedding] * (stored < vae.channels + extra))}

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.conditioning != "control":
            return super().read_part(data_set, path)
        names = [self.control_column.lower()] if self.control_column else ["control", "depth"]
        rows = read_rows(path, partners=names, encoding=self.encoding)
        if not (column := next((name for name in names if any(name in row.files for row in rows)), None)):
            raise UserError(f"{path} has no column {' or '.join(names)} of control videos. See --task.control_column.")
        return [Part(path, rows, data_set.weight, ("video", column))]

    def prepare(self, cut: Clip) -> dict[str, Any]:
        sample = {"latents": self.latents_of(cut), "prompt": self.prompt_of(cut.row.prompt)}
        if self.conditioning == "control":
            sample["condition"] = self.latents_of(cut, list(cut.files)[-1])
        if frames := self._masked_frames:
            shown = (torch.arange(len(cut.positions)) < frames)[:, None, None]
            sample["condition"] = self.latents_of(cut, shown=shown, how=frames)
        if self._takes_image:
            sample["image"] = self.latent_encoding.later("image", cut.key(), lambda: cut.pixels()[:, 0])
        return sample

    def largest_batch(self, size: int) -> Batch:
        sample = {"seed": 0, "latents": self.zero_latents(), "prompt": self.zero_prompt()}
        if self._masked_frames or self.conditioning == "control":
            sample["condition"] = self.zero_latents()
        if isinstance(image := self.latent_encoding.encoders.get("image"), ImageEncoder):
            sample["image"] = torch.zeros(image.feature_shape)
        return self.collate([sample] * size)

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        given, seeds = self.encoded(batch), batch["seed"]
        x, t = given["latents"], self.draw_times(seeds)
        noise = flow_matching.draw_noise(seeds, x.shape[1:], self.device)
        velocity = self._velocity(
            networks, given, flow_matching.noised(x, noise, t), t, self.with_dropout(given["prompt"], seeds)
        )
        # The frame that is given has nothing to predict. An image is all of that frame, and is learned from its text.
        first = int(self._replaces_first_latent and x.shape[2] > 1)
        return Loss(flow_matching.sample_mse(velocity[:, :, first:], (noise - x)[:, :, first:]).sum(), {"t": t.sum()})

    def _velocity(self, networks: Networks, given: dict[str, Tensor], x_t: Tensor, t: Tensor, prompt: Tensor) -> Tensor:
        if self._replaces_first_latent and x_t.shape[2] > 1:
            x_t = torch.cat([given["latents"][:, :, :1], x_t[:, :, 1:]], dim=2)
            t = t[:, None] * (torch.arange(x_t.shape[2], device=t.device) > 0)
        joined = [
            x_t,
            *([self._mask(x_t)] if self._masked_frames else []),
            *([given["condition"]] if "condition" in given else []),
        ]
        return flow_matching.predict(networks["transformer"], torch.cat(joined, dim=1), t, prompt, given.get("image"))

    def _mask(self, like: Tensor) -> Tensor:
        """One channel for each of the frames in a latent frame. The first latent frame holds only frame 0."""
        stride, (count, _, latent_frames, height, width) = self.autoencoder.temporal_stride, like.shape
        frames = (torch.arange(stride * latent_frames, device=like.device) - stride + 1).view(-1, stride).T
        return (frames < self._masked_frames).float()[None, :, :, None, None].expand(count, -1, -1, height, width)

    def requested(self, request: Request) -> dict[str, Any]:
        needed = {"first_frame": "image", "leading_frames": "video", "control": "control"}.get(self.conditioning)
        request.check(f"Conditioning on {self.conditioning}", needs=[needed] if needed else [], may_have=["prompt"])
        if needed:
            return self.requested_sample(request, {"video": getattr(request, needed)}, whole=True)
        return {"seed": request.seed, "latents": self.zero_latents(), "prompt": self.prompt_of(request.prompt)}

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        given, options = self.encoded(batch), self.samples

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            prompted = self._velocity(networks, given, x, t, given["prompt"])
            if options.guidance == 1:
                return prompted
            unprompted = self._velocity(networks, given, x, t, self.fixed_prompt(options.negative_prompt, 1))
            return flow_matching.guided(prompted, unprompted, options.guidance)

        noise = flow_matching.draw_noise(batch["seed"], given["latents"].shape[1:], self.device)
        latents = flow_matching.euler(
            velocity, noise, flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        )
        if self._replaces_first_latent and latents.shape[2] > 1:
            latents[:, :, :1] = given["latents"][:, :, :1]
        return {"video": self.autoencoder.decode(latents)[0]}
