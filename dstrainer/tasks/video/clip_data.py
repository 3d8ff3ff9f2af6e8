"""A task's clips: from its manifests to data sets, and from a batch to latents on the device."""

import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from dstrainer.data.video.clip_sampler import Clip, ClipSampler, Shape
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.latent_cache import LatentCache
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.data.video.rows import Row
from dstrainer.errors import UserError, require
from dstrainer.models.video.cached_encoding import CachedEncoders, PendingInput
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.family import Family
from dstrainer.tasks.video import data_set_options
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.prompts import Prompts
from dstrainer.tasks.video.size_checks import check_sizes, frames_problem
from dstrainer.tasks.video.task import Batch
from dstrainer.version import RUN_VERSION

logger = logging.getLogger(__name__)

# Clips of more lengths than this are worth a list of frame buckets.
_MANY_LENGTHS = 5


class ClipData(ABC):
    """Each task has a subclass, which says what a sample holds. Nothing is read until it is needed."""

    # Whether the task weights its loss by its samples' `loss_mask`.
    takes_loss_masks: ClassVar[bool] = False

    def __init__(self, task: Any) -> None:
        # A `ClipTask`, for its options, its family and its device.
        self.task = task
        self.run_version = RUN_VERSION
        # Found out when the data is read.
        self._has_masks = False

    def set_run_version(self, version: int) -> None:
        """A run from before version 3 goes on with every file of a folder as a clip, and without masks and repeats."""
        if version != self.run_version:
            self.run_version = version
            self._has_masks = False
            vars(self).pop("data_sets", None)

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
        self._check_shape(shape, "--task.")
        require(task.clips.cuts >= 1, "task.clips.cuts", task.clips.cuts, "1 or more")
        return ClipSampler(shape, self.side_multiple, self.family.vae.temporal_stride, task.clips)

    def _check_shape(self, shape: Shape, prefix: str) -> None:
        self.family.check_frames(shape[0])
        frame_multiple = self.family.vae.temporal_stride
        check_sizes(*shape, side_multiple=self.side_multiple, frame_multiple=frame_multiple, prefix=prefix)

    def _shape_of(self, data_set: DataSet, option: str) -> Shape:
        own = (data_set.num_frames, data_set.height, data_set.width)
        sizes = zip(own, self.sampler.shape, strict=True)
        frames, height, width = (of_task if size is None else size for size, of_task in sizes)
        self._check_shape((frames, height, width), f"In --task.{option}, for {data_set.path}, ")
        return frames, height, width

    @cached_property
    def _shapes(self) -> list[Shape]:
        """Those of all data sets. They follow from the options, without reading any data."""
        shapes = []
        for option, data in (("data", self.task.data), ("val_data", self.task.val_source)):
            shapes += [self._shape_of(data_set, option) for data_set in data_set_options.as_list(data)]
        return shapes or [self.sampler.shape]

    @property
    def largest_shape(self) -> Shape:
        """The frames, height and width of the data set whose samples have the most latents."""
        return max(self._shapes, key=lambda shape: math.prod(self.family.vae.latent_shape(*shape)))

    def zero_latents(self) -> Tensor:
        """In the shape of the largest sample."""
        return torch.zeros(self.family.vae.latent_shape(*self.largest_shape))

    def requested_latents(self) -> Tensor:
        """Zeros at the task's own size, which is that of a video made from a prompt alone."""
        return torch.zeros(self.family.vae.latent_shape(*self.sampler.shape))

    def _loss_mask_of(self, clip: Clip) -> Tensor:
        """The weights of the clip's latents, (1, T, H, W), each the mean of the mask over the pixels it stands for."""
        vae = self.family.vae
        pixels = clip.mask_pixels()
        # The first latent frame holds one frame, and each of the others `temporal_stride`.
        groups = [pixels[:1]]
        groups += [pixels[start : start + vae.temporal_stride] for start in range(1, len(pixels), vae.temporal_stride)]
        weights = [avg_pool2d(group.float().mean(0, keepdim=True), vae.spatial_stride) for group in groups]
        return torch.stack(weights, 1) / 255

    def read_rows(self, path: Path, *, partners: Sequence[str] = (), captions: bool = True) -> list[Row]:
        """Read a manifest or a folder as this run does."""
        encoding = self.task.encoding
        return read_rows(path, partners=partners, captions=captions, encoding=encoding, run_version=self.run_version)

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        """Read the rows of one of the data sets that --task.data lists. Its other options are applied afterwards."""
        return [Part(path, self.read_rows(path), data_set.weight)]

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        """Join the parts into one data set."""
        return ClipSet(parts, sampler, self.sample_of)

    def sample_of(self, clip: Clip) -> dict[str, Any]:
        # The copy holds no pixels.
        sample = {"seed": random.getrandbits(62), "cut": replace(clip)} | self.prepare(clip)
        if self._has_masks:
            # A clip without a mask gets ones, since the samples of a batch need the same keys.
            sample["loss_mask"] = self._loss_mask_of(clip)
        return sample

    @cached_property
    def data_sets(self) -> tuple[Any, Any]:
        """The training data set, and the validation data set or None."""
        task = self.task
        sampler = self.sampler
        self._check_frame_buckets()
        training = self.join(self._read_parts(task.data, "data"), sampler, training=True)
        validation = None
        if task.val_source:
            # Validation has no augmentation, and counts each sample once.
            options = replace(task.clips, random_start=False, random_crop=False, variants=1)
            parts = self._read_parts(task.val_source, "val_data")
            validation = self.join(parts, replace(sampler, options=options), training=False)
        if isinstance(training, ClipSet):
            self._warn_of_waste(training)
        if task.cache:
            for encoder in self.encoders.encoders.values():
                encoder.digest  # noqa: B018 (computed once here, and not in each worker)
        return training, validation or None

    def _read_parts(self, data: str | list[DataSet], option: str) -> list[Part]:
        require(data, f"task.{option}", data, "a manifest or a folder")
        data_sets = data_set_options.as_list(data)
        data_set_options.check(data_sets, option)
        training = option == "data"
        parts: list[Part] = []
        for data_set in data_sets:
            shape = self._shape_of(data_set, option)
            for part in self.read_part(data_set, Path(data_set.path).expanduser().absolute()):
                applied = data_set_options.apply(data_set, part, self.task.clips, self.run_version, training=training)
                parts.append(replace(self._settle_masks(data_set, applied), shape=shape))
        return parts

    def _check_frame_buckets(self) -> None:
        buckets = self.task.clips.frame_buckets
        longest = max(frames for frames, _, _ in self._shapes)
        for length in buckets:
            if problem := frames_problem("A length in --task.clips.frame_buckets", length, self.sampler.frame_multiple):
                raise UserError(problem)
            require(length <= longest, "task.clips.frame_buckets", buckets, f"at most num_frames, which is {longest}")

    def _settle_masks(self, data_set: DataSet, part: Part) -> Part:
        """Say whether the part's masks are used, and drop them if they are not."""
        masks = [row.mask for row in part.rows if row.mask]
        if not masks:
            return part
        if self.takes_loss_masks:
            self._has_masks = True
            message = "%s: %d of %d rows have a loss mask, such as %s. The others count in full."
            logger.info(message, part.path, len(masks), len(part.rows), masks[0])
            return part
        problem = f"{type(self.task).__name__} takes no loss mask, and does not use {masks[0]}."
        if isinstance(data_set.masks, str):
            raise UserError(f"{problem} Leave out the data set's `masks`.")
        logger.warning("%s It trains on whole frames.", problem)
        return replace(part, rows=data_set_options.without_masks(part.rows))

    def _warn_of_waste(self, data: ClipSet) -> None:
        if data.unused_shares:
            path, share = max(data.unused_shares.items(), key=lambda item: item[1])
            logger.warning(
                "%d video(s) are much longer than what is cut from them: %.0f%% of %s is never used. Raise "
                "--task.clips.cuts, or draw more starts with --task.clips.random_start and --task.clips.variants.",
                len(data.unused_shares),
                100 * share,
                path,
            )
        lengths = {frames for frames, _, _ in data.shapes}
        if len(lengths) > _MANY_LENGTHS and not self.task.clips.frame_buckets:
            logger.warning(
                "The %d samples have %d lengths and %d shapes, and a step takes only one shape, so batches may be "
                "short. A few lengths in --task.clips.frame_buckets fill them.",
                len(data),
                len(lengths),
                len(data.shapes),
            )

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
        sampler = self.sampler.for_request()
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
            if clip.mask:
                videos["loss_mask"] = clip.mask_pixels().expand(3, -1, -1, -1)
            yield {"caption": f"{clip.row.name}\n{clip.row.prompt}", **videos}
