"""Which frames and pixels of a video make a sample."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from dstrainer.data.video.decode import Media, VideoInfo, read_frames
from dstrainer.data.video.manifest import Row
from dstrainer.data.video.options import Clips
from dstrainer.data.video.probe_cache import ProbedFile
from dstrainer.errors import UnreadableSample

# Frames, height and width.
Shape = tuple[int, int, int]

# Of the aspect buckets, each of which is used both as landscape and as portrait.
_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3)


@dataclass
class ClipSampler:
    """Chooses the shape, the frames and the crop of each clip.

    A model takes sides that are multiples of `side_multiple`, and one more frame than a multiple of `frame_multiple`.
    """

    shape: Shape
    side_multiple: int
    frame_multiple: int
    options: Clips

    def shape_for(self, file: ProbedFile, resolution: float = 1.0) -> Shape:
        """The shape of a video's bucket, with its sides scaled by `resolution`."""
        info = file.info
        wanted = self.shape[0]
        available = self._available_frames(info)
        if available < wanted and not self.options.length_buckets:
            raise UnreadableSample(f"{file.path} is too short: it gives {available} of the {wanted} frames.")
        frames = (min(available, wanted) - 1) // self.frame_multiple * self.frame_multiple + 1

        def aspect_mismatch(sides: tuple[int, int]) -> float:
            height, width = sides
            return abs(math.log(height * info.width / (width * info.height)))

        height, width = min(self._bucket_sides, key=aspect_mismatch)
        return frames, self._round_side(height * resolution), self._round_side(width * resolution)

    def cut(self, row: Row, files: Mapping[str, ProbedFile], shape: Shape, variant: int) -> "Clip":
        """A clip of that shape. What is random in it depends only on the video's content and on `variant`."""
        video = files["video"]
        frames, height, width = shape
        # The order of the draws is fixed: the keys of cached latents depend on it.
        rng = random.Random(f"{video.digest} {variant}")

        last = min(file.info.frames for file in files.values()) - 1
        step = last / max(1, frames - 1) if self.options.frames == "even" else self._step(video.info)
        start = 0
        if self.options.random_start:
            latest_start = max(0, int(last - step * (frames - 1)))
            start = rng.randint(0, latest_start)
        positions = [min(last, start + step * number) for number in range(frames)]

        zoom = max(height / video.info.height, width / video.info.width)
        scaled_height = max(height, round(video.info.height * zoom))
        scaled_width = max(width, round(video.info.width * zoom))
        top = self._crop_offset(scaled_height - height, rng)
        left = self._crop_offset(scaled_width - width, rng)
        seed = rng.getrandbits(62)
        return Clip(row, files, positions, (scaled_height, scaled_width), (top, left, height, width), seed)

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
        return len(self.files) > 1 and not self.files[column].info.is_steady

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
