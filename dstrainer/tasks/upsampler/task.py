"""Learn to turn the latents of a small clip into those of the large one."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.data.video.encode import to_float
from dstrainer.data.video.options import Clips
from dstrainer.errors import require
from dstrainer.tasks.upsampler.data import UpsamplerData
from dstrainer.tasks.upsampler.degradation import DEGRADATIONS
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.clip_task import ClipTask
from dstrainer.tasks.video.task import Batch, Networks

_NORM_GROUPS = 32


@dataclass(kw_only=True)
class Noise:
    """Noise of one strength on input and target, for upsampling in the middle of sampling. Give one of the ranges.

    Args:
        sigma: The strength is uniform in this range, such as `[0, 0.4]`.
        steps: The strength is that of a step in this range of the sampling schedule, counted from 0. The end is
            excluded: `[40, 50]` is the last ten of 50. `[40, 40]` is step 40.
        schedule_steps: The length of that schedule.
        shift: Its shift.
    """

    sigma: tuple[float, float] | None = None
    steps: tuple[int, int] | None = None
    schedule_steps: int = 50
    shift: float = 5.0

    def draw(self, seed: int, *, includes_end: bool = False) -> float:
        """Draw a sample's noise strength."""
        rng = flow_matching.seeded_rng(seed, "sigma")
        if self.steps:
            first, end = self.steps
            last = end if includes_end else max(first, end - 1)
            return flow_matching.schedule(self.schedule_steps, self.shift)[rng.randint(first, last)]
        low, high = self.sigma or (0, 0)
        return rng.uniform(low, high)


@dataclass(kw_only=True)
class LatentUpsampler(ClipTask):
    """Train LTX-2's latent upsampler on Wan's latents, after VideoX-Fun. Only the model's VAE is read.

    Args:
        scale: 1.5, 2 or 4. The height and width are those of the large clip.
        channels: The network's width.
        blocks: Residual blocks before the upsampling, and again after it.
        resolutions: Also train at these shares of the size, such as `[0.5, 0.75]`.
        degradations: Before downscaling, apply this many of blur, noise, JPEG and resampling, such as `[1, 4]`.
        noise: Noise on the latents.
        latent_weight: The weight of the loss on the latents.
        pixel_weight: The weight of a loss against the clip's clean pixels, through the frozen decoder.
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
        self.require_within(0, self.noise.schedule_steps, "noise.steps")
        starts_in_time = not self.noise.steps or self.noise.steps[0] < self.noise.schedule_steps
        require(starts_in_time, "task.noise.steps", self.noise.steps, f"a range from below {self.noise.schedule_steps}")
        require(self.scale in (1.5, 2, 4), "task.scale", self.scale, "1.5, 2 or 4")
        require(self.channels % _NORM_GROUPS == 0, "task.channels", self.channels, f"a multiple of {_NORM_GROUPS}")
        require(all(0 < each <= 1 for each in self.resolutions), "task.resolutions", self.resolutions, "shares up to 1")
        require(self.latent_weight or self.pixel_weight, "task.pixel_weight", 0, "above 0 if the latent weight is 0")
        has_both_ranges = self.noise.sigma and self.noise.steps
        require(not has_both_ranges, "task.noise.steps", self.noise.steps, "left out with sigma")

    @property
    def _is_early_run(self) -> bool:
        """A run from before version 3 goes on with the end of `noise.steps`, and with noisy pixels as its target."""
        return self.clip_data.run_version < 3

    @property
    def decodes_in_loss(self) -> bool:
        return self.pixel_weight > 0

    @cached_property
    def clip_data(self) -> UpsamplerData:
        return UpsamplerData(self)

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from diffusers import LTX2LatentUpsamplerModel

        self._dtype = context.dtype
        model = LTX2LatentUpsamplerModel(
            self.family.vae.channels, self.channels, self.blocks, rational_spatial_scale=float(self.scale)
        )
        # Its blur kernel is a buffer that must have the input's dtype, and is exact in any.
        model.upsampler.blur_down.to(context.dtype)
        return {"upsampler": model}

    def recomputed_classes(self) -> list[str]:
        return ["ResBlock"]

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.clip_data.encoded(batch)
        seeds = batch["seed"]
        is_noised = bool(self.noise.sigma or self.noise.steps)
        if is_noised:
            sigma = torch.tensor(self._noise_strengths(seeds), device=self.device)
            for name in ("small", "large"):
                noise = flow_matching.draw_noise(seeds, inputs[name].shape[1:], self.device, name)
                inputs[name] = flow_matching.add_noise(inputs[name], noise, sigma)
        upsampled = self._upsample(networks, inputs["small"])
        metrics = {"latent_loss": flow_matching.sample_mse(upsampled, inputs["large"]).sum()}
        total = self.latent_weight * metrics["latent_loss"]
        if "pixels" in inputs:
            target = to_float(inputs["pixels"])
            if is_noised and self._is_early_run:
                target = self.family.vae.decode(inputs["large"])
            metrics["pixel_loss"] = flow_matching.sample_mse(self.family.vae.decode(upsampled), target).sum()
            total = total + self.pixel_weight * metrics["pixel_loss"]
        if not self.step.training:
            interpolated = nn.functional.interpolate(inputs["small"], upsampled.shape[2:], mode="trilinear")
            metrics["interpolation_loss"] = flow_matching.sample_mse(interpolated, inputs["large"]).sum()
        return Loss(total, metrics)

    def _noise_strengths(self, seeds: list[int]) -> list[float]:
        return [self.noise.draw(seed, includes_end=self._is_early_run) for seed in seeds]

    def _upsample(self, networks: Networks, latents: Tensor) -> Tensor:
        return networks["upsampler"](latents.to(self._dtype)).float()

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        small = self.clip_data.encoded({"small": batch["small"]})["small"]
        return {
            "upsampled": self.family.vae.decode(self._upsample(networks, small))[0],
            "low": self.family.vae.decode(small)[0],
        }

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": {"scale": self.scale}}
