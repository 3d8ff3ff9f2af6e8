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
from dstrainer.tasks.video.cached_encoding import Encoding, Pending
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
    def side_multiple(self) -> int: ...

    @abstractmethod
    def prepare(self, cut: Clip) -> dict[str, Any]:
        """A sample's own values. Tensors and pending ones among them are encoded and stacked by `encoded`."""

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
    def latent_encoding(self) -> Encoding:
        cache = LatentCache(Path(self.cache).expanduser().absolute()) if self.cache else None
        return Encoding(self.make_encoders(), cache)

    @cached_property
    def cutter(self) -> ClipSampler:
        shape, sides, frames = (
            (self.num_frames, self.height, self.width),
            self.side_multiple,
            self.autoencoder.temporal_stride,
        )
        check_sizes(*shape, side_multiple=sides, frame_multiple=frames)
        return ClipSampler(shape, sides, frames, self.clips)

    def zero_latents(self) -> Tensor:
        return torch.zeros(self.autoencoder.latent_shape(*self.cutter.shape))

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        return [Part(path, read_rows(path, encoding=self.encoding), data_set.weight)]

    def join(self, parts: Sequence[Part], cutter: ClipSampler, *, training: bool) -> Any:
        return ClipSet(parts, cutter, self.sample_of)

    def sample_of(self, cut: Clip) -> dict[str, Any]:
        # The copy holds no pixels.
        return {"seed": random.getrandbits(62), "cut": replace(cut)} | self.prepare(cut)

    @cached_property
    def data_sets(self) -> tuple[Any, Any]:
        # Validation has no augmentation, and counts each sample once.
        still = replace(self.cutter, options=replace(self.clips, random_start=False, random_crop=False, variants=1))
        training = self.join(self._parts(self.data, "data"), self.cutter, training=True)
        held_out = self.held_out and self.join(self._parts(self.held_out, "val_data"), still, training=False)
        for encoder in self.latent_encoding.encoders.values() if self.cache else ():
            encoder.digest  # noqa: B018 (found once here, and not in each worker)
        return training, held_out or None

    def _parts(self, data: str | list[DataSet], option: str) -> list[Part]:
        require(data, f"task.{option}", data, "a manifest or a folder")
        parts: list[Part] = []
        for each in [DataSet(path=data)] if isinstance(data, str) else data:
            require(each.weight is None or 0 < each.weight < math.inf, f"task.{option}.weight", each.weight, "above 0")
            parts += self.read_part(each, Path(each.path).expanduser().absolute())
        return [replace(part, rows=part.rows[: self.clips.max_samples]) for part in parts]

    def latents_of(self, cut: Clip, column: str = "video", *, shown: Tensor | None = None, how: object = None) -> Any:
        """`shown` is a mask of the pixels to keep, and `how` all that it depends on."""
        return self.latent_encoding.later("vae", (cut.key(column), how), lambda: (cut.pixels(column), shown))

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        return {
            name: self.stacked(name, self.latent_encoding.now(items, self.device))
            for name, items in batch.items()
            if isinstance(items[0], Tensor | Pending)
        }

    def stacked(self, name: str, values: list[Tensor]) -> Tensor:
        return torch.stack(values)

    def encode_constants(self) -> None:
        """For `dstrainer cache`: what training encodes beside its samples."""

    def requested_sample(self, request: Request, files: Mapping[str, str], *, whole: bool) -> dict[str, Any]:
        """With `whole` it has num_frames frames, and the last one of the input stays."""
        paths = {column: str(Path(name).expanduser().absolute()) for column, name in files.items()}
        known = {column: probe_file(path) for column, path in paths.items() if column != "audio"}
        cutter = replace(
            self.cutter, options=replace(self.clips, length_buckets=True, random_start=False, random_crop=False)
        )
        frames, height, width = cutter.shape_for(known["video"])
        cut = cutter.cut(
            Row(files["video"], request.prompt, paths), known, (self.num_frames if whole else frames, height, width), 0
        )
        return self.sample_of(cut) | {"seed": request.seed}

    def previews(self, batch: Batch) -> Iterator[dict[str, Tensor | str]]:
        for cut in batch["cut"]:
            yield (
                {"caption": f"{cut.row.name}\n{cut.row.prompt}", **{c: cut.pixels(c) for c in cut.files}} if cut else {}
            )

    def other_device_bytes(self, context: BuildContext) -> int:
        """A cache that has entries is taken to be full."""
        encoders = list(self.latent_encoding.encoders.values())
        if self.latent_encoding.cache and any(self.latent_encoding.cache.folder.glob("*/*.safetensors")):
            encoders = [self.autoencoder] * bool(self.samples.count or self.samples.prompts)
        sizes = [encoder.device_bytes() for encoder in encoders]
        return max(sizes, default=0) if self.offload_encoders else sum(sizes)

    def identity(self) -> dict[str, Any]:
        data = self.train_data()
        return {"data": {"samples": len(data), "digest": data.fingerprint}, "vae": self.autoencoder.digest}
