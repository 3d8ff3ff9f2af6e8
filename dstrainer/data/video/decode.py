"""Read videos, images and sound as a player presents them."""

import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from dstrainer.data.video.rows import IMAGE_SUFFIXES
from dstrainer.errors import UnreadableSample

# Containers round their timestamps.
_ROUNDING_FRAMES = 0.25
# A header may overstate the length by so much, and then the last frame stays.
_END_SLACK_FRAMES = 2
_EXIF_ORIENTATION = 0x0112
# The orientations that swap height and width.
_SIDEWAYS = (5, 6, 7, 8)
# For a task that needs the time between the frames of a folder. It is Wan's.
_FOLDER_FPS = 16.0


@dataclass(frozen=True, slots=True)
class Media:
    """A file or a folder of frames by its path; or with `content`, a file in memory, with that name in messages."""

    name: str
    content: bytes | None = None

    @property
    def is_image(self) -> bool:
        return Path(self.name).suffix.lower() in IMAGE_SUFFIXES

    @property
    def is_folder(self) -> bool:
        return self.content is None and os.path.isdir(self.name)  # noqa: PTH112 (takes any name)


@dataclass(frozen=True, slots=True)
class VideoInfo:
    """A video's length, its average frame rate, and its sides as a player shows them."""

    frames: int
    fps: float
    height: int
    width: int
    # Whether the frame rate is constant.
    is_steady: bool = True
    # False for a folder of frames, whose `fps` is only assumed.
    has_rate: bool = True


def probe(media: Media) -> VideoInfo:
    """Measure a video, an image or a folder of frames, from a header where that is possible."""
    if media.is_folder:
        files = frame_files(media)
        picture = _probe_image(Media(files[0]))
        return VideoInfo(len(files), _FOLDER_FPS, picture.height, picture.width, has_rate=False)
    if media.is_image:
        return _probe_image(media)
    with _open_video(media) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None or first.time is None:
            raise ValueError("it has no frames with timestamps")
        sides = first.height, round(first.width * (stream.sample_aspect_ratio or 1))
        height, width = _rotated(sides, _quarter_turns(first))
        frames = stream.frames
        fps = float(stream.average_rate or 0)
        if frames and fps and stream.duration:
            # A cut that did not re-encode keeps frames that are never shown.
            frames = min(frames, max(1, round(stream.duration * stream.time_base * fps)))
            timestamps = [entry.timestamp for entry in stream.index_entries]
        else:
            timestamps, fps = _scan_timestamps(media)
            frames = len(timestamps)
        drift_frames = _largest_drift(timestamps) * float(stream.time_base) * fps
        return VideoInfo(frames, fps, height, width, is_steady=drift_frames < _ROUNDING_FRAMES)


def frame_files(folder: Media) -> list[str]:
    """The images directly in a folder, in the order of their names' numbers: 2.png comes before 10.png."""
    with _errors_as_unreadable(folder):
        entries = [file for file in Path(folder.name).iterdir() if not file.name.startswith(".")]
        images = [file for file in entries if file.suffix.lower() in IMAGE_SUFFIXES]
        if not images:
            raise ValueError("it is a folder, and has no images to take as frames")
    return [str(file) for file in sorted(images, key=_natural_order)]


def _natural_order(file: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(32), file.name), file.name


def _probe_image(media: Media) -> VideoInfo:
    with _errors_as_unreadable(media), Image.open(media.name) as image:
        is_sideways = image.getexif().get(_EXIF_ORIENTATION, 1) in _SIDEWAYS
        width, height = image.size
    if is_sideways:
        return VideoInfo(frames=1, fps=1.0, height=width, width=height)
    return VideoInfo(frames=1, fps=1.0, height=height, width=width)


def _scan_timestamps(media: Media) -> tuple[list[int], float]:
    """The timestamps of all frames, and the average frame rate, for a video whose header lacks them."""
    with _open_video(media) as (container, stream):
        timestamps = sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None)
        seconds = float((max(timestamps) - min(timestamps)) * stream.time_base)
        fps = (len(timestamps) - 1) / seconds if seconds else 1.0
        return timestamps, fps


def _largest_drift(timestamps: list[int]) -> float:
    """How far the timestamps stray from even spacing."""
    if not timestamps:
        return 0.0
    even = np.linspace(timestamps[0], timestamps[-1], len(timestamps))
    return float(np.abs(np.subtract(timestamps, even)).max())


def read_frames(
    media: Media,
    info: VideoInfo,
    positions: Sequence[float],
    size: tuple[int, int],
    *,
    by_number: bool = False,
    background: str = "white",
) -> np.ndarray:
    """Decode frames as uint8 RGB of shape (T, *size, 3).

    A position is a time, measured in frames of the average length. With `by_number` it is a frame's number.
    `background` shows where an image is transparent.
    """
    if media.is_folder:
        return _read_frame_files(media, info, positions, size, background)
    if media.is_image:
        return np.stack([_read_image(media, size, background)] * len(positions))
    pictures: dict[float, np.ndarray] = {}
    with _open_video(media) as (container, stream):
        # AVI stores no times of showing, and FFmpeg's guesses are out of order where there are B-frames.
        by_number = by_number or container.format.name == "avi"
        player = _Player(container, stream, info.fps, by_number=by_number)
        for position in sorted(set(positions)):
            frame = player.frame_at(position)
            height, width = _rotated(size, player.turns)
            picture = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="BICUBIC", threads=1)
            pictures[position] = np.rot90(picture, player.turns)
    return np.stack([pictures[position] for position in positions])


def _read_frame_files(
    folder: Media, info: VideoInfo, positions: Sequence[float], size: tuple[int, int], background: str
) -> np.ndarray:
    files = frame_files(folder)
    if len(files) != info.frames:
        raise UnreadableSample(f"{folder.name} has {len(files)} frames, and had {info.frames} when the run started.")
    pictures = []
    for position in positions:
        frame = Media(files[min(len(files) - 1, int(position + _ROUNDING_FRAMES))])
        sides = _probe_image(frame)
        if (sides.height, sides.width) != (info.height, info.width):
            raise UnreadableSample(
                f"{frame.name} is {sides.width} x {sides.height}, and the first frame {info.width} x {info.height}."
            )
        pictures.append(_read_image(frame, size, background))
    return np.stack(pictures)


class _Player:
    """Decodes forwards only, and seeks where a key frame lies between the current frame and the wanted one."""

    def __init__(self, container: Any, stream: Any, fps: float, *, by_number: bool) -> None:
        self._container = container
        self._stream = stream
        self._fps = fps
        self._numbers = itertools.count() if by_number else None
        self._frames = container.decode(stream)
        self._shown = self._take()
        if self._shown is None:
            raise ValueError("it has no frames")
        # The decoded frame that waits to be shown, or None at the end.
        self._next = self._shown
        self._origin = self._shown.time
        self.turns = _quarter_turns(self._shown)

    def frame_at(self, position: float) -> Any:
        """The frame on screen at `position`, which must not lie before the last one asked for."""
        time = self._origin + (position + _ROUNDING_FRAMES) / self._fps
        if self._numbers is None:
            self._jump_towards(time)
        while self._next is not None and self._next.time <= time:
            self._shown = self._next
            self._next = self._take()
            if self._next is not None and self._next.time < self._shown.time:
                raise ValueError("its timestamps are out of order")
        end = self._shown.time + float((self._shown.duration or 0) * self._stream.time_base)
        if self._next is None and time > end + _END_SLACK_FRAMES / self._fps:
            raise ValueError(f"it is cut short, and ends after {end - self._origin:.2f} s")
        return self._shown

    def _take(self) -> Any:
        """Decode the next frame, or return None at the end."""
        frame = next(self._frames, None)
        if frame is None:
            return None
        if self._numbers is not None:
            # Give it the time that its number has at a constant rate.
            frame.pts = round(next(self._numbers) / self._fps / self._stream.time_base)
            frame.duration = 0
        if frame.is_corrupt or frame.time is None:
            raise ValueError("a frame is damaged")
        return frame

    def _jump_towards(self, time: float) -> None:
        """Seek to the last key frame before `time`, if that lies ahead."""
        if self._next is None:
            return
        entries = self._stream.index_entries
        timestamp = math.floor(time / self._stream.time_base)
        key = entries.search_timestamp(timestamp, backward=True, any_frame=False)
        if key < 0 or entries[key].timestamp <= self._next.pts:
            return
        # The index holds decoding times, so a jump can land on a frame that is shown too late.
        for target in (timestamp, entries[key].timestamp - 1, entries[0].timestamp):
            self._container.seek(target, stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._next = self._take()
            if self._next is not None and self._next.time <= time:
                return
        raise ValueError("it is cut short, or its index is damaged")


def _quarter_turns(frame: Any) -> int:
    return int(round(frame.rotation / 90) % 4)


def _rotated(sides: tuple[int, int], quarter_turns: int) -> tuple[int, int]:
    return sides[::-1] if quarter_turns % 2 else sides


def _read_image(media: Media, size: tuple[int, int], background: str) -> np.ndarray:
    with _errors_as_unreadable(media), Image.open(media.name) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its values are floats, which have no agreed scale; save it in 8 or 16 bits")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))


def read_sound(media: Media, start: float, seconds: float, rate: int) -> np.ndarray:
    """Decode a stretch of sound as mono. Up to a fifth of a second that is lacking at the end becomes silence."""
    first = round(start * rate)
    count = round(seconds * rate)
    resampler = av.AudioResampler("flt", "mono", rate)
    parts = [np.zeros(0, np.float32)]
    length = 0
    with _open_container(media) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        for frame in container.decode(audio=0):
            for resampled in resampler.resample(frame):
                samples = resampled.to_ndarray()[0]
                parts.append(samples)
                length += len(samples)
            if length >= first + count:
                break
        sound = np.concatenate(parts)[first : first + count]
        if len(sound) < count - rate // 5:
            raise ValueError(f"its sound ends after {length / rate:.2f} s, and {start + seconds:.2f} s are needed")
    return np.pad(sound, (0, count - len(sound)))


@contextmanager
def _errors_as_unreadable(media: Media) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableSample(f"{media.name} cannot be read: {reason}.") from None


@contextmanager
def _open_container(media: Media) -> Iterator[Any]:
    source = f"file:{media.name}" if media.content is None else io.BytesIO(media.content)
    # A playlist that is named like a video must not fetch anything.
    with _errors_as_unreadable(media), av.open(source, options={"protocol_whitelist": "file"}) as container:
        yield container


@contextmanager
def _open_video(media: Media) -> Iterator[tuple[Any, Any]]:
    with _open_container(media) as container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise ValueError("it has no video that FFmpeg can decode")
        # The workers are the parallelism.
        stream.codec_context.thread_count = 1
        yield container, stream
