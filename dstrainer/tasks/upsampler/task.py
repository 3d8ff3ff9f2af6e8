"""Learn to turn the latents of a small clip into those of the large one."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.encode import to_bytes, to_float
from dstrainer.data.video.manifest import Row, read_rows
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.errors import require
from dstrainer.tasks.upsampler.degradation import DEGRADATIONS, degrade, downscale
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.latent_base import LatentTask
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, Networks

_NORM_GROUPS = 32


@dataclass(kw_only=True)
class Noise:
    """Noise of one strength on input and target, for upsampling in the middle of sampling. Give one of the ranges.

    Args:
        sigma: The strength is uniform in this range, such as `[0, 0.4]`.
        steps: The strength is that of a step in this range of the sampling schedule, counted from 0.
        schedule_steps: The length of that schedule.
        shift: Its shift.
    """

    sigma: tuple[float, float] | None = None
    steps: tuple[int, int] | None = None
    schedule_steps: int = 50
    shift: float = 5.0

    def draw(self, seed: int) -> float:
        """Draw a sample's noise strength."""
        rng = flow_matching.seeded_rng(seed, "sigma")
        if self.steps:
            return flow_matching.schedule(self.schedule_steps, self.shift)[rng.randint(*self.steps)]
        low, high = self.sigma or (0, 0)
        return rng.uniform(low, high)


@dataclass(kw_only=True)
class LatentUpsampler(LatentTask):
    """Train LTX-2's latent upsampler on Wan's latents, after VideoX-Fun. Only the model's VAE is read.

    Args:
        scale: 1.5, 2 or 4. The height and width are those of the large clip.
        channels: The network's width.
        blocks: Residual blocks before the upsampling, and again after it.
        resolutions: Also train at these shares of the size, such as `[0.5, 0.75]`.
        degradations: Before downscaling, apply this many of blur, noise, JPEG and resampling, such as `[1, 4]`.
        noise: Noise on the latents.
        latent_weight: The weight of the loss on the latents.
        pixel_weight: The weight of a loss on the pixels, through the frozen decoder.
    """

    num_frames: int = 17
    height: int = 512
    width: int = 512
    clips: Clips = field(default_factory=lambda: Clips(stride=4, aspect_buckets=True))
    scale: float = 2.0
    channels: int = 1024
    blocks: int = 4
    resolutions: list[float] = field(default_factory=list)
    degradations: tuple[int, int] | None = None
    noise: Noise = field(default_factory=Noise)
    latent_weight: float = 1.0
    pixel_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("channels blocks noise.schedule_steps noise.shift")
        self.require_within(0, 1e9, "latent_weight pixel_weight")
        self.require_within(0, len(DEGRADATIONS), "degradations")
        self.require_within(0, 1, "noise.sigma")
        self.require_within(0, self.noise.schedule_steps - 1, "noise.steps")
        require(self.scale in (1.5, 2, 4), "task.scale", self.scale, "1.5, 2 or 4")
        require(self.channels % _NORM_GROUPS == 0, "task.channels", self.channels, f"a multiple of {_NORM_GROUPS}")
        require(all(0 < each <= 1 for each in self.resolutions), "task.resolutions", self.resolutions, "shares up to 1")
        require(self.latent_weight or self.pixel_weight, "task.pixel_weight", 0, "above 0 if the latent weight is 0")
        has_both_ranges = self.noise.sigma and self.noise.steps
        require(not has_both_ranges, "task.noise.steps", self.noise.steps, "left out with sigma")

    @property
    def is_random(self) -> bool:
        return super().is_random or bool(self.degradations)

    @property
    def side_multiple(self) -> int:
        stride = self.autoencoder.spatial_stride
        return math.lcm(stride, round(stride * self.scale))

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from diffusers import LTX2LatentUpsamplerModel

        self._dtype = context.dtype
        model = LTX2LatentUpsamplerModel(
            self.autoencoder.channels, self.channels, self.blocks, rational_spatial_scale=float(self.scale)
        )
        # Its blur kernel is a buffer that must have the input's dtype, and is exact in any.
        model.upsampler.blur_down.to(context.dtype)
        return {"upsampler": model}

    def recomputed_classes(self) -> list[str]:
        return ["ResBlock"]

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        return [Part(path, read_rows(path, captions=False, encoding=self.encoding), data_set.weight)]

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        return ClipSet(parts, sampler, self.sample_of, [1.0, *self.resolutions] if training else [1.0])

    def prepare(self, clip: Clip) -> dict[str, Any]:
        degradation_key = (*self.degradations, clip.seed) if self.degradations else self.degradations
        key = (clip.key(), self.scale, degradation_key)
        sample = {
            "large": self.latents_of(clip),
            "small": self.latent_encoding.cached_or_pending("vae", key, lambda: (self._small_pixels(clip), None)),
        }
        if self.pixel_weight:
            sample["pixels"] = clip.pixels()
        return sample

    def _small_pixels(self, clip: Clip) -> Tensor:
        pixels = to_float(clip.pixels())
        if self.degradations:
            pixels = degrade(pixels, self.degradations, random.Random(clip.seed))
        return to_bytes(downscale(pixels, self.scale))

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        for clip, preview in zip(batch["cut"], super().previews(batch), strict=True):
            yield preview | {"small": self._small_pixels(clip)}

    def largest_batch(self, size: int) -> Batch:
        large = self.zero_latents()
        height = round(large.shape[2] / self.scale)
        width = round(large.shape[3] / self.scale)
        small = large[..., :height, :width].clone()
        return self.collate([{"seed": 0, "large": large, "small": small}] * size)

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.encoded(batch)
        seeds = batch["seed"]
        is_noised = bool(self.noise.sigma or self.noise.steps)
        if is_noised:
            sigma = torch.tensor([self.noise.draw(seed) for seed in seeds], device=self.device)
            for name in ("small", "large"):
                noise = flow_matching.draw_noise(seeds, inputs[name].shape[1:], self.device, name)
                inputs[name] = flow_matching.add_noise(inputs[name], noise, sigma)
        upsampled = self._upsample(networks, inputs["small"])
        metrics = {"latent_loss": flow_matching.sample_mse(upsampled, inputs["large"]).sum()}
        total = self.latent_weight * metrics["latent_loss"]
        if "pixels" in inputs:
            target = self.autoencoder.decode(inputs["large"]) if is_noised else to_float(inputs["pixels"])
            metrics["pixel_loss"] = flow_matching.sample_mse(self.autoencoder.decode(upsampled), target).sum()
            total = total + self.pixel_weight * metrics["pixel_loss"]
        if not self.step.training:
            interpolated = nn.functional.interpolate(inputs["small"], upsampled.shape[2:], mode="trilinear")
            metrics["interpolation_loss"] = flow_matching.sample_mse(interpolated, inputs["large"]).sum()
        return Loss(total, metrics)

    def _upsample(self, networks: Networks, latents: Tensor) -> Tensor:
        return networks["upsampler"](latents.to(self._dtype)).float()

    def requested(self, request: Request) -> dict[str, Any]:
        """Take the request's video as the small clip, at its own size and rate."""
        request.check(type(self).__name__, needs=["video"])
        probed = probe_file(str(Path(str(request.video)).expanduser().absolute()))
        shape = (self.num_frames, probed.info.height, probed.info.width)
        side_multiple = round(self.side_multiple / self.scale)
        sampler = ClipSampler(shape, side_multiple, self.autoencoder.temporal_stride, Clips())
        clip = sampler.cut(Row(probed.path, "", {}), {"video": probed}, sampler.shape_for(probed), 0)
        return {"seed": request.seed, "small": self.latents_of(clip)}

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        small = self.encoded({"small": batch["small"]})["small"]
        return {
            "upsampled": self.autoencoder.decode(self._upsample(networks, small))[0],
            "low": self.autoencoder.decode(small)[0],
        }

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": {"scale": self.scale}}
