"""A task's clips: from its manifests to data sets, and from a batch to latents on the device."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.latent_cache import LatentCache
from dstrainer.data.video.manifest import Row, read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.errors import require
from dstrainer.models.video.cached_encoding import CachedEncoders, PendingInput
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Family
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.prompts import Prompts
from dstrainer.tasks.video.size_checks import check_sizes
from dstrainer.tasks.video.task import Batch


class ClipData(ABC):
    """Each task has a subclass, which says what a sample holds. Nothing is read until it is needed."""

    def __init__(self, task: Any) -> None:
        # A `ClipTask`, for its options, its family and its device.
        self.task = task

    @property
    def family(self) -> Family:
        return self.task.family

    @abstractmethod
    def prepare(self, clip: Clip) -> dict[str, Any]:
        """The task's own values for a sample. `encoded` later encodes and stacks its tensors and pending inputs."""

    @abstractmethod
    def largest_sample(self) -> dict[str, Any]:
        """Zeros in the shapes of the largest encoded sample, for `dstrainer plan`."""

    @abstractmethod
    def requested(self, request: Request) -> dict[str, Any]:
        """Turn a request into a sample that the task's `generate` can take."""

    @property
    def is_random(self) -> bool:
        """Whether a clip's variants differ."""
        return bool(self.task.clips.random_start or self.task.clips.random_crop)

    @property
    def side_multiple(self) -> int:
        """What a clip's height and width must be multiples of."""
        return self.family.side_multiple

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return {"vae": self.family.vae, "text": self.family.text_encoder()}

    def constant_prompts(self) -> list[str]:
        """Those that training needs beside its samples'."""
        return ["", self.task.samples.negative_prompt, *self.task.samples.prompts]

    @cached_property
    def encoders(self) -> CachedEncoders:
        cache = LatentCache(Path(self.task.cache).expanduser().absolute()) if self.task.cache else None
        return CachedEncoders(self.make_encoders(), cache)

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.task, self.family, self.encoders)

    @cached_property
    def sampler(self) -> ClipSampler:
        task = self.task
        shape = (task.num_frames, task.height, task.width)
        side_multiple = self.side_multiple
        frame_multiple = self.family.vae.temporal_stride
        self.family.check_frames(task.num_frames)
        check_sizes(*shape, side_multiple=side_multiple, frame_multiple=frame_multiple)
        return ClipSampler(shape, side_multiple, frame_multiple, task.clips)

    def zero_latents(self) -> Tensor:
        return torch.zeros(self.family.vae.latent_shape(*self.sampler.shape))

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        """Read the rows of one of the data sets that --task.data lists."""
        return [Part(path, read_rows(path, encoding=self.task.encoding), data_set.weight)]

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        """Join the parts into one data set."""
        return ClipSet(parts, sampler, self.sample_of)

    def sample_of(self, clip: Clip) -> dict[str, Any]:
        # The copy holds no pixels.
        return {"seed": random.getrandbits(62), "cut": replace(clip)} | self.prepare(clip)

    @cached_property
    def data_sets(self) -> tuple[Any, Any]:
        """The training data set, and the validation data set or None."""
        task = self.task
        sampler = self.sampler
        training = self.join(self._read_parts(task.data, "data"), sampler, training=True)
        validation = None
        if task.val_source:
            # Validation has no augmentation, and counts each sample once.
            options = replace(task.clips, random_start=False, random_crop=False, variants=1)
            parts = self._read_parts(task.val_source, "val_data")
            validation = self.join(parts, replace(sampler, options=options), training=False)
        if task.cache:
            for encoder in self.encoders.encoders.values():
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
        return [replace(part, rows=part.rows[: self.task.clips.max_samples]) for part in parts]

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        """Encode the batch's pending inputs, and stack its tensors on the device. Other values are left out."""
        tensors = {}
        for name, items in batch.items():
            if isinstance(items[0], Tensor | PendingInput):
                values = self.encoders.resolve(items, self.task.device)
                tensors[name] = self.family.stack_prompts(values) if name.endswith("prompt") else torch.stack(values)
        return tensors

    def requested_sample(self, request: Request, files: Mapping[str, str], *, whole: bool) -> dict[str, Any]:
        """Make a sample of a request's files. With `whole` it has num_frames frames, the input's last one repeated."""
        paths = {column: str(Path(name).expanduser().absolute()) for column, name in files.items()}
        probed = {column: probe_file(path) for column, path in paths.items() if column != "audio"}
        options = replace(self.task.clips, length_buckets=True, random_start=False, random_crop=False)
        sampler = replace(self.sampler, options=options)
        frames, height, width = sampler.shape_for(probed["video"])
        if whole:
            frames = self.task.num_frames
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
