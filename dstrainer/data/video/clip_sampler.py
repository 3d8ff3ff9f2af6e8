"""Which frames and pixels of a video make a sample."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch

from dstrainer.data.video.decode import Media, VideoInfo, read_frames
from dstrainer.data.video.options import Clips
from dstrainer.data.video.probe_cache import ProbedFile
from dstrainer.data.video.rows import Row
from dstrainer.errors import UnreadableSample

# Frames, height and width.
Shape = tuple[int, int, int]

# Of the aspect buckets, each of which is used both as landscape and as portrait.
_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3)
# A mask whose brightest pixel is darker than this, of 255, holds class numbers or nothing.
_DARKEST_MASK = 8


class Section(NamedTuple):
    """One of the equal parts of a video, each of which gives a sample."""

    number: int
    of: int


_WHOLE = Section(0, 1)


@dataclass
class ClipSampler:
    """Chooses the shape, the frames and the crop of each clip.

    A model takes sides that are multiples of `side_multiple`, and one more frame than a multiple of `frame_multiple`.
    """

    shape: Shape
    side_multiple: int
    frame_multiple: int
    options: Clips

    def for_request(self) -> "ClipSampler":
        """The sampler for an input of `dstrainer sample`: of any length, and without augmentation."""
        options = replace(self.options, length_buckets=True, frame_buckets=[], random_start=False, random_crop=False)
        return replace(self, options=options)

    def shape_for(self, file: ProbedFile, resolution: float = 1.0) -> Shape:
        """The shape of a video's bucket, with its sides scaled by `resolution`."""
        info = file.info
        frames = self._length_for(file)

        def aspect_mismatch(sides: tuple[int, int]) -> float:
            height, width = sides
            return abs(math.log(height * info.width / (width * info.height)))

        height, width = min(self._bucket_sides, key=aspect_mismatch)
        return frames, self._round_side(height * resolution), self._round_side(width * resolution)

    def sections(self, info: VideoInfo, frames: int) -> list[Section]:
        """The parts of a video from each of which a clip of so many frames is cut."""
        count = min(self.options.cuts, self._available_frames(info) // frames)
        return [Section(number, count) for number in range(count)]

    def unused_share(self, file: ProbedFile) -> float:
        """The least share of a video that lies outside all of its clips, in every epoch."""
        options = self.options
        frames = self._length_for(file)
        available = self._available_frames(file.info)
        starts = (options.variants or math.inf) if options.random_start else 1
        unused = available - starts * frames * len(self.sections(file.info, frames))
        # So few are lost to the model's 4k+1 frames, whatever the options.
        if options.frames == "even" or unused < self.frame_multiple:
            return 0.0
        return unused / available

    def cut(
        self,
        row: Row,
        files: Mapping[str, ProbedFile],
        shape: Shape,
        variant: int,
        section: Section = _WHOLE,
        mask: ProbedFile | None = None,
    ) -> "Clip":
        """A clip of that shape. What is random in it depends only on the video's content, `variant` and `section`."""
        video = files["video"]
        frames, height, width = shape
        # The seed and the order of the draws are fixed: the keys of cached latents depend on them.
        label = f"{video.digest} {variant}"
        rng = random.Random(f"{label} {section.number}" if section.number else label)
        positions = self._positions(files, frames, section, rng)

        zoom = max(height / video.info.height, width / video.info.width)
        scaled_height = max(height, round(video.info.height * zoom))
        scaled_width = max(width, round(video.info.width * zoom))
        top = self._crop_offset(scaled_height - height, rng)
        left = self._crop_offset(scaled_width - width, rng)
        seed = rng.getrandbits(62)
        return Clip(row, files, positions, (scaled_height, scaled_width), (top, left, height, width), seed, mask)

    def _length_for(self, file: ProbedFile) -> int:
        wanted = self.shape[0]
        available = self._available_frames(file.info)
        if available >= wanted:
            return wanted
        if not self.options.length_buckets:
            raise UnreadableSample(f"{file.path} is too short: it gives {available} of the {wanted} frames.")
        if not self.options.frame_buckets or file.info.frames == 1:
            return (available - 1) // self.frame_multiple * self.frame_multiple + 1
        # A bucket of one frame is for images only.
        fitting = [length for length in self.options.frame_buckets if 1 < length <= available]
        if not fitting:
            raise UnreadableSample(
                f"{file.path} is too short: it gives {available} frames, and --task.clips.frame_buckets has no "
                "length that a video of so few can take."
            )
        return max(fitting)

    def _positions(
        self, files: Mapping[str, ProbedFile], frames: int, section: Section, rng: random.Random
    ) -> list[float]:
        length = min(file.info.frames for file in files.values())
        first = length * section.number // section.of
        last = max(first, length * (section.number + 1) // section.of - 1)
        step = (last - first) / max(1, frames - 1) if self.options.frames == "even" else self._step(files["video"].info)
        start = first
        if self.options.random_start:
            latest_start = max(first, int(last - step * (frames - 1)))
            start = rng.randint(first, latest_start)
        return [min(length - 1, start + step * number) for number in range(frames)]

    def _available_frames(self, info: VideoInfo) -> int:
        if self.options.frames == "even" or info.frames == 1:
            return info.frames
        return int((info.frames - 0.5) / self._step(info)) + 1

    def _crop_offset(self, spare_pixels: int, rng: random.Random) -> int:
        return rng.randint(0, spare_pixels) if self.options.random_crop else spare_pixels // 2

    def _step(self, info: VideoInfo) -> float:
        """The distance between two frames of a clip, in frames of the video."""
        if self.options.frames == "stride":
            return self.options.stride
        if not info.has_rate:
            return 1
        step = info.fps / self.options.fps
        # 23.976 frames a second count as 24.
        return round(step) if math.isclose(step, round(step), rel_tol=0.005) else step

    @cached_property
    def _bucket_sides(self) -> list[tuple[int, int]]:
        """The height and width of each bucket. All have about the area that was asked for."""
        _, height, width = self.shape
        if not self.options.aspect_buckets:
            return [(height, width)]
        area = height * width
        asked_ratio = max(height / width, width / height)
        sides = [(height, width), (width, height)]
        for ratio in _ASPECT_RATIOS:
            if not math.isclose(ratio, asked_ratio, rel_tol=0.06):
                short = self._round_side((area / ratio) ** 0.5)
                long = self._round_side((area * ratio) ** 0.5)
                sides += [(short, long), (long, short)]
        return sides

    def _round_side(self, side: float) -> int:
        return max(1, round(side / self.side_multiple)) * self.side_multiple


@dataclass
class Clip:
    """One sample of a row, decoded only if it is asked for. Paired videos share the frames and the crop."""

    row: Row
    files: Mapping[str, ProbedFile]
    # Of its frames in the video, as `read_frames` takes them.
    positions: list[float]
    # The height and width to which the frames are scaled before the crop.
    scaled: tuple[int, int]
    # Top, left, height and width, within the scaled frame.
    box: tuple[int, int, int, int]
    # For a task's own augmentation.
    seed: int
    # The image or video that weights its loss.
    mask: ProbedFile | None = None
    _decoded: dict[str, torch.Tensor] = field(default_factory=dict, init=False)

    def key(self, column: str = "video") -> tuple[object, ...]:
        """All that `pixels` depends on."""
        return (
            self.files[column].digest,
            [float(position) for position in self.positions],
            self.scaled,
            self.box,
            self._by_number(column),
        )

    def _by_number(self, column: str) -> bool:
        """Whether to pick frames by number. At a variable rate, paired videos agree in that and not in time."""
        is_paired = len(self.files) > 1 or (self.mask is not None and self.mask.info.frames > 1)
        return is_paired and not self.files[column].info.is_steady

    def pixels(self, column: str = "video") -> torch.Tensor:
        """The decoded clip, as uint8 of shape (3, T, H, W)."""
        if column not in self._decoded:
            file = self.files[column]
            top, left, height, width = self.box
            frames = read_frames(
                Media(file.path), file.info, self.positions, self.scaled, by_number=self._by_number(column)
            )
            cropped = torch.from_numpy(frames)[:, top : top + height, left : left + width]
            self._decoded[column] = cropped.permute(3, 0, 1, 2).contiguous()
        return self._decoded[column]

    def mask_pixels(self) -> torch.Tensor:
        """The red channel of its mask, as uint8 of shape (T, H, W). White, without a mask."""
        top, left, height, width = self.box
        shape = (len(self.positions), height, width)
        if self.mask is None:
            return torch.tensor(255, dtype=torch.uint8).expand(shape)
        info = self.mask.info
        is_still = info.frames == 1
        positions = [0.0] if is_still else [min(info.frames - 1, position) for position in self.positions]
        frames = read_frames(
            Media(self.mask.path), info, positions, self.scaled, by_number=not info.is_steady, background="black"
        )
        red = torch.from_numpy(frames)[..., 0]
        if red.max() < _DARKEST_MASK:
            raise UnreadableSample(f"The loss mask {self.mask.path} is all black. Make what is to be learned white.")
        return red[:, top : top + height, left : left + width].expand(shape)
