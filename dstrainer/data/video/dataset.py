"""Several data sets of clips as the samples of one task."""

import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dstrainer.data.bucket_order import mixture_of
from dstrainer.data.video.clip_sampler import Clip, ClipSampler, Section, Shape
from dstrainer.data.video.decode import VideoInfo
from dstrainer.data.video.probe_cache import ProbedFile, probe_files
from dstrainer.data.video.rows import Row
from dstrainer.errors import UnreadableSample, UserError

# Programs that derive one video from another, such as optical flow, drop a frame or two.
_MAX_FRAME_COUNT_DIFFERENCE = 2
# A mask may be smaller than its clip, with its sides rounded.
_MASK_ASPECT_TOLERANCE = 0.05
# A video of which more than this is never used counts as long.
_NOTABLE_UNUSED_SHARE = 1 / 3


@dataclass
class Part:
    """One data set's rows, whose `columns` must be videos."""

    path: Path
    rows: list[Row]
    weight: float | None = None
    columns: Sequence[str] = ("video",)
    # A folder of its latents, if they were encoded elsewhere.
    latents: str | None = None
    # Of its samples, if that is not the task's.
    shape: Shape | None = None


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
    section: Section
    mask: ProbedFile | None
    sampler: ClipSampler


class ClipSet:
    """The usable clips of several data sets, each once for each of its cuts and of the `resolutions`.

    `prepare` makes the task's sample from a clip.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        sampler: ClipSampler,
        prepare: Callable[[Clip], Any],
        resolutions: Sequence[float] = (1.0,),
    ) -> None:
        _check_lengths(parts, sampler)
        self._sampler = sampler
        self._prepare = prepare
        # The reason for each row that cannot be used.
        self.left_out: list[str] = []
        # By path, the share of each long video that no sample shows.
        self.unused_shares: dict[str, float] = {}
        by_part = [self._entries_of(part, resolutions) for part in parts]
        self._entries: list[_Entry] = []
        for part, entries in zip(parts, by_part, strict=True):
            if not entries:
                raise UserError(f"No clip of {part.path} can be used. The last: {self.left_out[-1]}")
            self._entries += entries
        # Of the buckets.
        self.shapes = sorted({entry.shape for entry in self._entries})
        bucket_of = {shape: bucket for bucket, shape in enumerate(self.shapes)}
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
        return entry.sampler.cut(entry.row, entry.files, entry.shape, variant, entry.section, entry.mask)

    def _entries_of(self, part: Part, resolutions: Sequence[float]) -> list[_Entry]:
        """The entries of one data set. Its unusable rows are noted in `left_out`."""
        probed = probe_files(part.path, _video_paths(part))
        sampler = replace(self._sampler, shape=part.shape or self._sampler.shape)
        # Most videos of a data set are alike, so their cuts are worked out once.
        cuts: dict[VideoInfo, list[tuple[Shape, Section]]] = {}
        unused_shares: dict[VideoInfo, float] = {}
        entries = []
        for row in part.rows:
            try:
                files = {column: _probed_file(part, row, column, probed) for column in part.columns}
                video = files["video"]
                _check_frame_counts(video, files.values())
                mask = _checked_mask(video, probed[row.mask]) if row.mask else None
                if video.info not in cuts:
                    cuts[video.info] = _cuts_of(video, sampler, resolutions)
                    unused_shares[video.info] = sampler.unused_share(video)
            except UnreadableSample as error:
                self.left_out.append(str(error))
                continue
            entries += [_Entry(row, files, shape, section, mask, sampler) for shape, section in cuts[video.info]]
            if unused_shares[video.info] > _NOTABLE_UNUSED_SHARE:
                self.unused_shares[video.path] = unused_shares[video.info]
        return entries


def _check_lengths(parts: Sequence[Part], sampler: ClipSampler) -> None:
    """Without length buckets all samples have one length, on which a task may rely."""
    if sampler.options.length_buckets:
        return
    rule = "All samples must have --task.num_frames frames in Distill, and with --task.clips.length_buckets false"
    if sampler.options.frame_buckets:
        raise UserError(f"{rule}. Leave out --task.clips.frame_buckets.")
    for part in parts:
        if part.shape and part.shape[0] != sampler.shape[0]:
            raise UserError(f"{rule}. Leave out the num_frames of {part.path}.")


def _cuts_of(video: ProbedFile, sampler: ClipSampler, resolutions: Sequence[float]) -> list[tuple[Shape, Section]]:
    shapes = dict.fromkeys(sampler.shape_for(video, resolution) for resolution in resolutions)
    return [(shape, section) for shape in shapes for section in sampler.sections(video.info, shape[0])]


def _video_paths(part: Part) -> Iterator[str]:
    for row in part.rows:
        for column in part.columns:
            if column in row.files:
                yield row.files[column]
        if row.mask:
            yield row.mask


def _probed_file(part: Part, row: Row, column: str, probed: Mapping[str, ProbedFile | UnreadableSample]) -> ProbedFile:
    if column not in row.files:
        raise UnreadableSample(f"{row.name} in {part.path} has no file in the column {column}.")
    result = probed[row.files[column]]
    if isinstance(result, UnreadableSample):
        raise result
    return result


def _checked_mask(video: ProbedFile, mask: ProbedFile | UnreadableSample) -> ProbedFile:
    """A mask is one picture for all frames, or as long as its video. It has the video's shape, at any size."""
    if isinstance(mask, UnreadableSample):
        raise UnreadableSample(f"The loss mask of {video.path}: {mask}")
    if mask.info.frames > 1:
        _check_frame_counts(video, [mask])
    aspects = [file.info.width / file.info.height for file in (video, mask)]
    if not math.isclose(*aspects, rel_tol=_MASK_ASPECT_TOLERANCE):
        raise UnreadableSample(
            f"The loss mask {mask.path} is {mask.info.width} x {mask.info.height}, which is not the shape of "
            f"{video.path}, {video.info.width} x {video.info.height}."
        )
    return mask


def _check_frame_counts(video: ProbedFile, paired: Iterable[ProbedFile]) -> None:
    """Check that the videos paired with a clip are about as long as it is."""
    for other in paired:
        if abs(other.info.frames - video.info.frames) > _MAX_FRAME_COUNT_DIFFERENCE:
            raise UnreadableSample(
                f"{other.path} has {other.info.frames} frames, and {video.path}, its pair, {video.info.frames}."
            )
