"""Several data sets of clips as the samples of one task."""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dstrainer.data.bucket_order import mixture_of
from dstrainer.data.video.clip_sampler import Clip, ClipSampler, Shape
from dstrainer.data.video.decode import VideoInfo
from dstrainer.data.video.manifest import Row
from dstrainer.data.video.probe_cache import ProbedFile, probe_files
from dstrainer.errors import UnreadableSample, UserError

# Programs that derive one video from another, such as optical flow, drop a frame or two.
_MAX_FRAME_COUNT_DIFFERENCE = 2


@dataclass
class Part:
    """One data set's rows, whose `columns` must be videos."""

    path: Path
    rows: list[Row]
    weight: float | None = None
    columns: Sequence[str] = ("video",)
    # A folder of its latents, if they were encoded elsewhere.
    latents: str | None = None


def digest_of(descriptions: Iterator[object]) -> str:
    """A digest of the objects' printed forms, for a data set's fingerprint."""
    digest = xxhash.xxh3_64()
    for description in descriptions:
        digest.update(os.fsencode(ascii(description)))
    return digest.hexdigest()


class _Entry(NamedTuple):
    row: Row
    files: dict[str, ProbedFile]
    shape: Shape


class ClipSet:
    """The usable clips of several data sets, each once for each of the `resolutions`.

    `prepare` makes the task's sample from a clip.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        sampler: ClipSampler,
        prepare: Callable[[Clip], Any],
        resolutions: Sequence[float] = (1.0,),
    ) -> None:
        self._sampler = sampler
        self._prepare = prepare
        # The reason for each row that cannot be used.
        self.left_out: list[str] = []
        by_part = [self._entries_of(part, resolutions) for part in parts]
        self._entries: list[_Entry] = []
        for part, entries in zip(parts, by_part, strict=True):
            if not entries:
                raise UserError(f"No clip of {part.path} can be used. The last: {self.left_out[-1]}")
            self._entries += entries
        shapes = sorted({entry.shape for entry in self._entries})
        bucket_of = {shape: bucket for bucket, shape in enumerate(shapes)}
        self.buckets = [bucket_of[entry.shape] for entry in self._entries]
        self.mixture = mixture_of([len(entries) for entries in by_part], [part.weight for part in parts])

    @property
    def fingerprint(self) -> str:
        """A digest of only what the order depends on, so a caption or a clip can be fixed in the middle of a run."""
        return digest_of(
            (entry.row.name, list(entry.files), bucket)
            for entry, bucket in zip(self._entries, self.buckets, strict=True)
        )

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        # With `variants` at 0, every draw is a new one.
        variant_count = self._sampler.options.variants or 2**62
        return self.variant(index, random.randrange(variant_count))

    def variant(self, index: int, number: int) -> Any:
        """The task's sample for one fixed draw of what is random."""
        return self._prepare(self.cut(index, number))

    def cut(self, index: int, variant: int = 0) -> Clip:
        entry = self._entries[index]
        return self._sampler.cut(entry.row, entry.files, entry.shape, variant)

    def _entries_of(self, part: Part, resolutions: Sequence[float]) -> list[_Entry]:
        """The entries of one data set. Its unusable rows are noted in `left_out`."""
        probed = probe_files(part.path, _video_paths(part))
        # Most videos of a data set are alike, so their shapes are worked out once.
        shapes: dict[VideoInfo, list[Shape]] = {}
        entries = []
        for row in part.rows:
            try:
                files = {column: _probed_file(part, row, column, probed) for column in part.columns}
                _check_frame_counts(files)
                video = files["video"]
                if video.info not in shapes:
                    shapes[video.info] = self._distinct_shapes(video, resolutions)
            except UnreadableSample as error:
                self.left_out.append(str(error))
                continue
            entries += [_Entry(row, files, shape) for shape in shapes[video.info]]
        return entries

    def _distinct_shapes(self, video: ProbedFile, resolutions: Sequence[float]) -> list[Shape]:
        shapes = [self._sampler.shape_for(video, resolution) for resolution in resolutions]
        return list(dict.fromkeys(shapes))


def _video_paths(part: Part) -> Iterator[str]:
    for row in part.rows:
        for column in part.columns:
            if column in row.files:
                yield row.files[column]


def _probed_file(part: Part, row: Row, column: str, probed: Mapping[str, ProbedFile | UnreadableSample]) -> ProbedFile:
    if column not in row.files:
        raise UnreadableSample(f"{row.name} in {part.path} has no file in the column {column}.")
    result = probed[row.files[column]]
    if isinstance(result, UnreadableSample):
        raise result
    return result


def _check_frame_counts(files: Mapping[str, ProbedFile]) -> None:
    """Check that the videos paired with a clip are about as long as it is."""
    video = files["video"]
    for other in files.values():
        if abs(other.info.frames - video.info.frames) > _MAX_FRAME_COUNT_DIFFERENCE:
            raise UnreadableSample(
                f"{other.path} has {other.info.frames} frames, and {video.path}, its pair, {video.info.frames}."
            )
