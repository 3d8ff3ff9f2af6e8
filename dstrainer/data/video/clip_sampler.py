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

_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2, 3)


@dataclass
class ClipSampler:
    """A model takes sides that are multiples of `side_multiple`, and one more frame than a multiple of the other."""

    shape: Shape
    side_multiple: int
    frame_multiple: int
    options: Clips

    def shape_for(self, known: ProbedFile, resolution: float = 1.0) -> Shape:
        info, wanted = known.info, self.shape[0]
        available = (
            info.frames
            if self.options.frames == "even" or info.frames == 1
            else int((info.frames - 0.5) / self._step(info)) + 1
        )
        if available < wanted and not self.options.length_buckets:
            raise UnreadableSample(f"{known.path} is too short: it gives {available} of the {wanted} frames.")
        frames = (min(available, wanted) - 1) // self.frame_multiple * self.frame_multiple + 1
        height, width = min(self._sides, key=lambda each: abs(math.log(each[0] * info.width / (each[1] * info.height))))
        return frames, self._rounded(height * resolution), self._rounded(width * resolution)

    def cut(self, row: Row, files: Mapping[str, ProbedFile], shape: Shape, variant: int) -> "Clip":
        info, (frames, height, width) = files["video"].info, shape
        draws = random.Random(f"{files['video'].digest} {variant}")
        last = min(known.info.frames for known in files.values()) - 1
        step = last / max(1, frames - 1) if self.options.frames == "even" else self._step(info)
        start = draws.randint(0, max(0, int(last - step * (frames - 1)))) if self.options.random_start else 0
        positions = [min(last, start + step * number) for number in range(frames)]
        zoom = max(height / info.height, width / info.width)
        scaled = max(height, round(info.height * zoom)), max(width, round(info.width * zoom))
        top, left = (
            draws.randint(0, room) if self.options.random_crop else room // 2
            for room in (scaled[0] - height, scaled[1] - width)
        )
        return Clip(row, files, positions, scaled, (top, left, height, width), draws.getrandbits(62))

    def _step(self, info: VideoInfo) -> float:
        if self.options.frames == "stride":
            return self.options.stride
        step = info.fps / self.options.fps
        # 23.976 frames a second count as 24.
        return round(step) if math.isclose(step, round(step), rel_tol=0.005) else step

    @cached_property
    def _sides(self) -> list[tuple[int, int]]:
        _, height, width = self.shape
        if not self.options.aspect_buckets:
            return [(height, width)]
        area, asked = height * width, max(height / width, width / height)
        ratios = [ratio for ratio in _RATIOS if not math.isclose(ratio, asked, rel_tol=0.06)]
        wide = [(self._rounded((area / ratio) ** 0.5), self._rounded((area * ratio) ** 0.5)) for ratio in ratios]
        return [sides for each in [(height, width), *wide] for sides in (each, each[::-1])]

    def _rounded(self, side: float) -> int:
        return max(1, round(side / self.side_multiple)) * self.side_multiple


@dataclass
class Clip:
    """One sample of a row, decoded only if it is asked for. Paired videos share the frames and the crop."""

    row: Row
    files: Mapping[str, ProbedFile]
    positions: list[float]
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
        """At a variable rate, paired videos agree in their frames' numbers and not in their times."""
        return len(self.files) > 1 and not self.files[column].info.is_steady

    def pixels(self, column: str = "video") -> torch.Tensor:
        """Bytes (3, T, H, W)."""
        if column not in self._decoded:
            known, (top, left, height, width) = self.files[column], self.box
            frames = read_frames(
                Media(known.path), known.info, self.positions, self.scaled, by_number=self._by_number(column)
            )
            cropped = torch.from_numpy(frames)[:, top : top + height, left : left + width]
            self._decoded[column] = cropped.permute(3, 0, 1, 2).contiguous()
        return self._decoded[column]
