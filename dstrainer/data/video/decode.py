"""Read videos, images and sound as a player presents them."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageOps

from dstrainer.data.video.manifest import IMAGE_SUFFIXES
from dstrainer.errors import UnreadableSample

# In frames. Containers round their timestamps.
_ROUNDING = 0.25
# In frames. A header may overstate the length by so much, and then the last frame stays.
_SLACK = 2


@dataclass(frozen=True, slots=True)
class Media:
    """A file by its path; or with `content`, one that is in memory and has that name in messages."""

    name: str
    content: bytes | None = None

    @property
    def is_image(self) -> bool:
        return Path(self.name).suffix.lower() in IMAGE_SUFFIXES


@dataclass(frozen=True, slots=True)
class VideoInfo:
    """The sides are as shown. `fps` is the average."""

    frames: int
    fps: float
    height: int
    width: int
    is_steady: bool = True


def probe(media: Media) -> VideoInfo:
    if media.is_image:
        with _reading(media), Image.open(media.name) as image:
            is_turned = image.getexif().get(0x0112, 1) in (5, 6, 7, 8)
            return VideoInfo(1, 1.0, *(image.size if is_turned else image.size[::-1]))
    with _video(media) as (container, stream):
        first = next(container.decode(stream), None)
        if first is None or first.time is None:
            raise ValueError("it has no frames with timestamps")
        sides = first.height, round(first.width * (stream.sample_aspect_ratio or 1))
        frames, fps = stream.frames, float(stream.average_rate or 0)
        if frames and fps and stream.duration:
            # A cut that did not re-encode keeps frames that are never shown.
            frames = min(frames, max(1, round(stream.duration * stream.time_base * fps)))
            stamps = [entry.timestamp for entry in stream.index_entries]
        else:
            stamps, fps = _count_frames(media)
            frames = len(stamps)
        drift = np.abs(np.subtract(stamps, np.linspace(stamps[0], stamps[-1], len(stamps)))).max() if stamps else 0
        is_steady = bool(drift * float(stream.time_base) * fps < _ROUNDING)
        return VideoInfo(frames, fps, *(sides[::-1] if _quarter_turns(first) % 2 else sides), is_steady)


def _count_frames(media: Media) -> tuple[list[int], float]:
    with _video(media) as (container, stream):
        stamps = sorted(packet.pts for packet in container.demux(stream) if packet.pts is not None)
        seconds = float((max(stamps) - min(stamps)) * stream.time_base)
        return stamps, (len(stamps) - 1) / seconds if seconds else 1.0


def read_frames(
    media: Media, info: VideoInfo, positions: Sequence[float], size: tuple[int, int], *, by_number: bool = False
) -> np.ndarray:
    """RGB bytes (T, *size, 3) for positions that are times, in frames of the average length, or else frame numbers."""
    if media.is_image:
        return np.stack([_read_image(media, size)] * len(positions))
    pictures: dict[float, np.ndarray] = {}
    with _video(media) as (container, stream):
        # AVI stores no times of showing, and FFmpeg's guesses are out of order where there are B-frames.
        player = _Player(container, stream, info.fps, counting=by_number or container.format.name == "avi")
        for position in sorted(set(positions)):
            frame = player.frame_at(position)
            height, width = size[::-1] if player.turns % 2 else size
            picture = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="BICUBIC", threads=1)
            pictures[position] = np.rot90(picture, player.turns)
    return np.stack([pictures[position] for position in positions])


class _Player:
    """Goes forwards only, and jumps where a key frame lies between the current frame and the wanted one."""

    def __init__(self, container: Any, stream: Any, fps: float, *, counting: bool) -> None:
        self._container, self._stream, self._fps = container, stream, fps
        self._numbers = itertools.count() if counting else None
        self._frames = container.decode(stream)
        self._shown = self._next = self._take()
        if self._shown is None:
            raise ValueError("it has no frames")
        self._origin, self.turns = self._shown.time, _quarter_turns(self._shown)

    def frame_at(self, position: float) -> Any:
        time = self._origin + (position + _ROUNDING) / self._fps
        if self._numbers is None:
            self._jump_towards(time)
        while self._next is not None and self._next.time <= time:
            self._shown, self._next = self._next, self._take()
            if self._next is not None and self._next.time < self._shown.time:
                raise ValueError("its timestamps are out of order")
        end = self._shown.time + float((self._shown.duration or 0) * self._stream.time_base)
        if self._next is None and time > end + _SLACK / self._fps:
            raise ValueError(f"it is cut short, and ends after {end - self._origin:.2f} s")
        return self._shown

    def _take(self) -> Any:
        frame = next(self._frames, None)
        if frame is not None and self._numbers is not None:
            frame.pts, frame.duration = round(next(self._numbers) / self._fps / self._stream.time_base), 0
        if frame is not None and (frame.is_corrupt or frame.time is None):
            raise ValueError("a frame is damaged")
        return frame

    def _jump_towards(self, time: float) -> None:
        entries, stamp = self._stream.index_entries, math.floor(time / self._stream.time_base)
        key = entries.search_timestamp(stamp, backward=True, any_frame=False) if self._next is not None else -1
        if key < 0 or entries[key].timestamp <= self._next.pts:
            return
        # The index holds decoding times, so a jump can land on a frame that is shown too late.
        for target in (stamp, entries[key].timestamp - 1, entries[0].timestamp):
            self._container.seek(target, stream=self._stream)
            self._frames = self._container.decode(self._stream)
            self._next = self._take()
            if self._next is not None and self._next.time <= time:
                return
        raise ValueError("it is cut short, or its index is damaged")


def _quarter_turns(frame: Any) -> int:
    return int(round(frame.rotation / 90) % 4)


def _read_image(media: Media, size: tuple[int, int]) -> np.ndarray:
    with _reading(media), Image.open(media.name) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its values are floats, which have no agreed scale; save it in 8 or 16 bits")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        # What is transparent shows a white page.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.asarray(image.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))


def read_sound(media: Media, start: float, seconds: float, rate: int) -> np.ndarray:
    """Mono. Up to a fifth of a second that is lacking at the end is silence."""
    first, count = round(start * rate), round(seconds * rate)
    parts, resampler, length = [np.zeros(0, np.float32)], av.AudioResampler("flt", "mono", rate), 0
    with _opened(media) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound")
        for frame in container.decode(audio=0):
            parts += (resampled := [each.to_ndarray()[0] for each in resampler.resample(frame)])
            if (length := length + sum(map(len, resampled))) >= first + count:
                break
        sound = np.concatenate(parts)[first : first + count]
        if len(sound) < count - rate // 5:
            raise ValueError(f"its sound ends after {length / rate:.2f} s, and {start + seconds:.2f} s are needed")
    return np.pad(sound, (0, count - len(sound)))


@contextmanager
def _reading(media: Media) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableSample(f"{media.name} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def _opened(media: Media) -> Iterator[Any]:
    source = f"file:{media.name}" if media.content is None else io.BytesIO(media.content)
    # A playlist that is named like a video must not fetch anything.
    with _reading(media), av.open(source, options={"protocol_whitelist": "file"}) as container:
        yield container


@contextmanager
def _video(media: Media) -> Iterator[tuple[Any, Any]]:
    with _opened(media) as container:
        if (stream := container.streams.best("video")) is None or stream.codec_context is None:
            raise ValueError("it has no video that FFmpeg can decode")
        # The workers are the parallelism.
        stream.codec_context.thread_count = 1
        yield container, stream
