"""A task that works on the latents of Wan's VAE."""

import math
import random
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from dstrainer.api.task import BuildContext
from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.latent_cache import LatentCache
from dstrainer.data.video.manifest import Row, read_rows
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.errors import UserError, require
from dstrainer.models.pretrained_files import Component
from dstrainer.models.wan.encoders import FrozenEncoder, Vae
from dstrainer.tasks.video.cached_encoding import CachedEncoders, PendingInput
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.size_checks import check_sizes
from dstrainer.tasks.video.task import Batch, VideoTask


@dataclass(kw_only=True)
class LatentTask(VideoTask):
    """A task on clips.

    Args:
        model: A Wan pipeline in diffusers' layout: a folder, or a name on the Hugging Face hub.
        data: A manifest or a folder of clips; or several, as `[{path: a.csv, weight: 3}, {path: b, weight: 1}]`.
        val_data: The same, for validation.
        revision: The model's branch, tag or commit on the hub.
        variant: The variant of its weights, such as bf16.
        vae: Take the VAE from this folder or hub name instead.
        clips: How a sample is cut from a video.
        cache: Keep encoded clips and prompts in this folder. Training fills it, and so does `dstrainer cache`.
        offload_encoders: Keep the VAE and the other encoders in host memory between uses.
        vae_batch_size: Clips that the VAE takes at once.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("clips.stride clips.fps clips.max_samples vae_batch_size")
        self.require_within(0, math.inf, "clips.variants")
        if self.cache and self.is_random and not self.clips.variants:
            raise UserError("--task.cache cannot hold augmentation that is drawn afresh. Set --task.clips.variants.")

    @property
    def is_random(self) -> bool:
        """Whether a clip's variants differ."""
        return self.clips.random_start or self.clips.random_crop

    @property
    @abstractmethod
    def side_multiple(self) -> int:
        """What a clip's height and width must be multiples of."""

    @abstractmethod
    def prepare(self, clip: Clip) -> dict[str, Any]:
        """The task's own values for a sample. `encoded` later encodes and stacks its tensors and pending inputs."""

    @property
    def playing_fps(self) -> float:
        return self.clips.fps

    @cached_property
    def pipeline(self) -> Component:
        return Component(self.model, "--task.model", revision=self.revision, variant=self.variant)

    @cached_property
    def autoencoder(self) -> Vae:
        source = Component(self.vae, "--task.vae", variant=self.variant) if self.vae else self.pipeline
        return Vae(source.part_or_whole("vae"), offload=self.offload_encoders, batch_size=self.vae_batch_size)

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return {"vae": self.autoencoder}

    @cached_property
    def latent_encoding(self) -> CachedEncoders:
        cache = LatentCache(Path(self.cache).expanduser().absolute()) if self.cache else None
        return CachedEncoders(self.make_encoders(), cache)

    @cached_property
    def clip_sampler(self) -> ClipSampler:
        shape = (self.num_frames, self.height, self.width)
        side_multiple = self.side_multiple
        frame_multiple = self.autoencoder.temporal_stride
        check_sizes(*shape, side_multiple=side_multiple, frame_multiple=frame_multiple)
        return ClipSampler(shape, side_multiple, frame_multiple, self.clips)

    def zero_latents(self) -> Tensor:
        return torch.zeros(self.autoencoder.latent_shape(*self.clip_sampler.shape))

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        """Read the rows of one of the data sets that --task.data lists."""
        return [Part(path, read_rows(path, encoding=self.encoding), data_set.weight)]

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        """Join the parts into one data set."""
        return ClipSet(parts, sampler, self.sample_of)

    def sample_of(self, clip: Clip) -> dict[str, Any]:
        # The copy holds no pixels.
        return {"seed": random.getrandbits(62), "cut": replace(clip)} | self.prepare(clip)

    @cached_property
    def data_sets(self) -> tuple[Any, Any]:
        sampler = self.clip_sampler
        training = self.join(self._read_parts(self.data, "data"), sampler, training=True)
        validation = None
        if self.val_source:
            # Validation has no augmentation, and counts each sample once.
            options = replace(self.clips, random_start=False, random_crop=False, variants=1)
            parts = self._read_parts(self.val_source, "val_data")
            validation = self.join(parts, replace(sampler, options=options), training=False)
        if self.cache:
            for encoder in self.latent_encoding.encoders.values():
                encoder.digest  # noqa: B018 (computed once here, and not in each worker)
        return training, validation or None

    def _read_parts(self, data: str | list[DataSet], option: str) -> list[Part]:
        require(data, f"task.{option}", data, "a manifest or a folder")
        data_sets = [DataSet(path=data)] if isinstance(data, str) else data
        parts: list[Part] = []
        for data_set in data_sets:
            weight = data_set.weight
            require(weight is None or 0 < weight < math.inf, f"task.{option}.weight", weight, "above 0")
            parts += self.read_part(data_set, Path(data_set.path).expanduser().absolute())
        return [replace(part, rows=part.rows[: self.clips.max_samples]) for part in parts]

    def latents_of(self, clip: Clip, column: str = "video", *, shown: Tensor | None = None, how: object = None) -> Any:
        """The clip's cached or pending latents. `shown` is a mask of the pixels to keep, and `how` its cache key."""
        key = (clip.key(column), how)
        return self.latent_encoding.cached_or_pending("vae", key, lambda: (clip.pixels(column), shown))

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        """Encode the batch's pending inputs, and stack its tensors on the device. Other values are left out."""
        tensors = {}
        for name, items in batch.items():
            if isinstance(items[0], Tensor | PendingInput):
                tensors[name] = self.stacked(name, self.latent_encoding.resolve(items, self.device))
        return tensors

    def stacked(self, name: str, values: list[Tensor]) -> Tensor:
        return torch.stack(values)

    def encode_constants(self) -> None:
        """Encode what training needs beside its samples, for `dstrainer cache`."""

    def requested_sample(self, request: Request, files: Mapping[str, str], *, whole: bool) -> dict[str, Any]:
        """Make a sample of a request's files. With `whole` it has num_frames frames, the input's last one repeated."""
        paths = {column: str(Path(name).expanduser().absolute()) for column, name in files.items()}
        probed = {column: probe_file(path) for column, path in paths.items() if column != "audio"}
        options = replace(self.clips, length_buckets=True, random_start=False, random_crop=False)
        sampler = replace(self.clip_sampler, options=options)
        frames, height, width = sampler.shape_for(probed["video"])
        if whole:
            frames = self.num_frames
        clip = sampler.cut(Row(files["video"], request.prompt, paths), probed, (frames, height, width), 0)
        return self.sample_of(clip) | {"seed": request.seed}

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        for clip in batch["cut"]:
            # Precomputed latents and bare prompts have no clip.
            if not clip:
                yield {}
                continue
            videos = {column: clip.pixels(column) for column in clip.files}
            yield {"caption": f"{clip.row.name}\n{clip.row.prompt}", **videos}

    def other_device_bytes(self, context: BuildContext) -> int:
        """The encoders' weights. A cache that has entries is taken to be full, so only sample videos need the VAE."""
        encoders = list(self.latent_encoding.encoders.values())
        cache = self.latent_encoding.cache
        if cache and any(cache.folder.glob("*/*.safetensors")):
            encoders = [self.autoencoder] if self.samples.count or self.samples.prompts else []
        sizes = [encoder.device_bytes() for encoder in encoders]
        return max(sizes, default=0) if self.offload_encoders else sum(sizes)

    def identity(self) -> dict[str, Any]:
        data = self.train_data()
        return {"data": {"samples": len(data), "digest": data.fingerprint}, "vae": self.autoencoder.digest}
