"""LatentUpsampler's samples: a clip, and a smaller copy that may be degraded."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.encode import to_bytes, to_float
from dstrainer.data.video.manifest import Row, read_rows
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.tasks.upsampler.degradation import degrade, downscale
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch


class UpsamplerData(ClipData):
    @property
    def is_random(self) -> bool:
        return super().is_random or bool(self.task.degradations)

    @property
    def side_multiple(self) -> int:
        stride = self.family.vae.spatial_stride
        return math.lcm(stride, round(stride * self.task.scale))

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return {"vae": self.family.vae}

    def constant_prompts(self) -> list[str]:
        return []

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        return [Part(path, read_rows(path, captions=False, encoding=self.task.encoding), data_set.weight)]

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        return ClipSet(parts, sampler, self.sample_of, [1.0, *self.task.resolutions] if training else [1.0])

    def prepare(self, clip: Clip) -> dict[str, Any]:
        degradation_key = (*self.task.degradations, clip.seed) if self.task.degradations else self.task.degradations
        key = (clip.key(), self.task.scale, degradation_key)
        sample = {
            "large": self.encoders.latents_of(clip),
            "small": self.encoders.cached_or_pending("vae", key, lambda: (self._small_pixels(clip), None)),
        }
        if self.task.pixel_weight:
            sample["pixels"] = clip.pixels()
        return sample

    def _small_pixels(self, clip: Clip) -> Tensor:
        pixels = to_float(clip.pixels())
        if self.task.degradations:
            pixels = degrade(pixels, self.task.degradations, random.Random(clip.seed))
        return to_bytes(downscale(pixels, self.task.scale))

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        for clip, preview in zip(batch["cut"], super().previews(batch), strict=True):
            yield preview | {"small": self._small_pixels(clip)}

    def largest_sample(self) -> dict[str, Any]:
        large = self.zero_latents()
        height = round(large.shape[2] / self.task.scale)
        width = round(large.shape[3] / self.task.scale)
        sample = {"large": large, "small": large[..., :height, :width].clone()}
        if self.task.pixel_weight:
            sample["pixels"] = torch.zeros(3, *self.largest_shape, dtype=torch.uint8)
        return sample

    def requested(self, request: Request) -> dict[str, Any]:
        """Take the request's video as the small clip, at its own size and rate."""
        request.check(type(self.task).__name__, needs=["video"])
        probed = probe_file(str(Path(str(request.video)).expanduser().absolute()))
        shape = (self.task.num_frames, probed.info.height, probed.info.width)
        side_multiple = round(self.side_multiple / self.task.scale)
        sampler = ClipSampler(shape, side_multiple, self.family.vae.temporal_stride, Clips())
        clip = sampler.cut(Row(probed.path, "", {}), {"video": probed}, sampler.shape_for(probed), 0)
        return {"seed": request.seed, "small": self.encoders.latents_of(clip)}
