"""A task that has a model family and clip data, and hands each of them its part of the work."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from types import NoneType
from typing import Any, Literal

from torch import Tensor

from dstrainer.api.task import BuildContext
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.errors import UserError
from dstrainer.models.families import family_of
from dstrainer.models.video.family import Family
from dstrainer.models.video.options import ModelOptions
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, VideoTask


@dataclass(kw_only=True)
class ClipTask(VideoTask):
    """A task on the latents of clips.

    Args:
        model: A pipeline of Wan, Cosmos-Predict2 or Qwen-Image: a folder, or a name on the Hugging Face hub.
        data: A manifest or a folder of clips; or several, as `[{path: a.csv, weight: 3}, {path: b, weight: 1}]`.
        val_data: The same, for validation.
        revision: The model's branch, tag or commit on the hub.
        variant: The variant of its weights, such as bf16.
        vae: Take the VAE from this folder, file or hub name instead.
        clips: How a sample is cut from a video.
        cache: Keep encoded clips and prompts in this folder. Training fills it, and so does `dstrainer cache`.
        offload_encoders: Keep the VAE and the other encoders in host memory between uses.
        vae_batch_size: Clips that the VAE takes at once.
        vae_precision: What the VAE computes in. bf16 halves its memory.
        vae_tile: Have the VAE work on overlapping tiles of this many pixels a side, such as 256.
    """

    model: str
    data: str | list[DataSet]
    val_data: str | list[DataSet] | None = field(default_factory=NoneType)  # type: ignore[assignment]
    revision: str | None = None
    variant: str | None = None
    vae: str | None = None
    clips: Clips = field(default_factory=Clips)
    cache: str | None = None
    offload_encoders: bool = False
    vae_batch_size: int = 1
    vae_precision: Literal["fp32", "bf16"] = "fp32"
    vae_tile: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("clips.stride clips.fps clips.max_samples vae_batch_size vae_tile")
        self.require_within(0, math.inf, "clips.variants")
        if self.cache and self.clip_data.is_random and not self.clips.variants:
            raise UserError("--task.cache cannot hold augmentation that is drawn afresh. Set --task.clips.variants.")

    @cached_property
    def family(self) -> Family:
        return family_of(ModelOptions.of_task(self))

    @cached_property
    @abstractmethod
    def clip_data(self) -> ClipData: ...

    @property
    def playing_fps(self) -> float:
        return self.clips.fps

    @property
    def data_sets(self) -> tuple[Any, Any]:
        return self.clip_data.data_sets

    def requested(self, request: Request) -> dict[str, Any]:
        return self.clip_data.requested(request)

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        return self.clip_data.previews(batch)

    def largest_batch(self, size: int) -> Batch:
        return self.collate([{"seed": 0} | self.clip_data.largest_sample()] * size)

    def other_device_bytes(self, context: BuildContext) -> int:
        """The encoders' weights. A cache that has entries is taken to be full, so only sample videos need the VAE."""
        encoders = list(self.clip_data.encoders.encoders.values())
        cache = self.clip_data.encoders.cache
        if cache and any(cache.folder.glob("*/*.safetensors")):
            encoders = [self.family.vae] if self.samples.count or self.samples.prompts else []
        sizes = [encoder.device_bytes() for encoder in encoders]
        return max(sizes, default=0) if self.offload_encoders else sum(sizes)

    def identity(self) -> dict[str, Any]:
        data = self.data_sets[0]
        return {"data": {"samples": len(data), "digest": data.fingerprint}, "vae": self.family.vae.digest}
