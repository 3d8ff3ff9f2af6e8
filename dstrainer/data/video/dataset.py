"""Several data sets of clips as the samples of one task."""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from dstrainer.data.video.clip_sampler import Clip, ClipSampler, Shape
from dstrainer.data.video.manifest import Row
from dstrainer.data.video.probe_cache import ProbedFile, probe_files
from dstrainer.errors import UnreadableSample, UserError

# Programs that derive one video from another, such as optical flow, drop a frame or two.
_FRAMES_APART = 2


@dataclass
class Part:
    """One data set's rows, whose `columns` must be videos."""

    path: Path
    rows: list[Row]
    weight: float | None = None
    columns: Sequence[str] = ("video",)
    # A folder of its latents, if they were encoded elsewhere.
    latents: str | None = None


def mixture_of(parts: Sequence[Part], lengths: Sequence[int]) -> list[tuple[int, float]]:
    if all(part.weight is None for part in parts):
        return []
    return [(length, part.weight or 1.0) for part, length in zip(parts, lengths, strict=True)]


def digest_of(descriptions: Iterator[object]) -> str:
    digest = xxhash.xxh3_64()
    for description in descriptions:
        digest.update(os.fsencode(ascii(description)))
    return digest.hexdigest()


class ClipSet:
    """`prepare` makes the task's sample from a cut. Each clip stands once for each of the `resolutions`."""

    def __init__(
        self,
        parts: Sequence[Part],
        cutter: ClipSampler,
        prepare: Callable[[Clip], Any],
        resolutions: Sequence[float] = (1.0,),
    ) -> None:
        self._cutter, self._prepare = cutter, prepare
        self.left_out: list[str] = []
        by_part = [list(self._entries_of(part, resolutions)) for part in parts]
        for part, entries in zip(parts, by_part, strict=True):
            if not entries:
                raise UserError(f"No clip of {part.path} can be used. The last: {self.left_out[-1]}")
        self._entries = [entry for entries in by_part for entry in entries]
        labels = {shape: label for label, shape in enumerate(sorted({shape for _, _, shape in self._entries}))}
        self.buckets = [labels[shape] for _, _, shape in self._entries]
        self.mixture = mixture_of(parts, list(map(len, by_part)))

    @property
    def fingerprint(self) -> str:
        """Of what the order depends on. A caption or a clip can be mended in the middle of a run."""
        return digest_of(
            (row.name, list(files), label) for (row, files, _), label in zip(self._entries, self.buckets, strict=True)
        )

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Any:
        return self.variant(index, random.randrange(self._cutter.options.variants or 2**62))

    def variant(self, index: int, number: int) -> Any:
        return self._prepare(self.cut(index, number))

    def cut(self, index: int, variant: int = 0) -> Clip:
        return self._cutter.cut(*self._entries[index], variant)

    def _entries_of(
        self, part: Part, resolutions: Sequence[float]
    ) -> Iterator[tuple[Row, dict[str, ProbedFile], Shape]]:
        paths = (row.files[column] for row in part.rows for column in part.columns if column in row.files)
        catalog, shapes = probe_files(part.path, paths), {}
        for row in part.rows:
            try:
                files = {column: _known(part, row, column, catalog) for column in part.columns}
                video = _paired(files)
                if video.info not in shapes:
                    shapes[video.info] = dict.fromkeys(self._cutter.shape_for(video, each) for each in resolutions)
                yield from ((row, files, shape) for shape in shapes[video.info])
            except UnreadableSample as error:
                self.left_out.append(str(error))


def _known(part: Part, row: Row, column: str, catalog: Mapping[str, ProbedFile | UnreadableSample]) -> ProbedFile:
    if column not in row.files:
        raise UnreadableSample(f"{row.name} in {part.path} has no file in the column {column}.")
    if isinstance(known := catalog[row.files[column]], UnreadableSample):
        raise known
    return known


def _paired(files: Mapping[str, ProbedFile]) -> ProbedFile:
    """The clip, if the videos that go with it have its frames."""
    video = files["video"]
    for other in files.values():
        if abs(other.info.frames - video.info.frames) > _FRAMES_APART:
            raise UnreadableSample(
                f"{other.path} has {other.info.frames} frames, and {video.path}, its pair, {video.info.frames}."
            )
    return video
