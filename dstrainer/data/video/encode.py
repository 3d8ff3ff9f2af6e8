"""Write pixels as MP4, GIF or PNG. Pixels are (3, T, H, W): uint8, or floats in [-1, 1]."""

import io
from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image

_GIF_SIDE = 320


def to_float(pixels: torch.Tensor) -> torch.Tensor:
    return pixels / 127.5 - 1


def to_bytes(pixels: torch.Tensor) -> torch.Tensor:
    if pixels.dtype == torch.uint8:
        return pixels
    return ((pixels.detach().float().nan_to_num() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def _frames(pixels: torch.Tensor) -> np.ndarray:
    return to_bytes(pixels).permute(1, 2, 3, 0).cpu().contiguous().numpy()


def as_mp4(pixels: torch.Tensor, fps: float) -> bytes:
    frames = _frames(pixels)
    # yuv420p, which every player takes, needs even sides.
    height, width = frames.shape[1:3]
    padding = [(0, height % 2), (0, width % 2), (0, 0)]
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "14"})
        stream.height = height + height % 2
        stream.width = width + width % 2
        stream.pix_fmt = "yuv420p"
        stream.codec_context.thread_count = 1
        # A frame at a time, since a long video is mapped from a file and must not be copied whole.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.pad(frame, padding, "edge"), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def as_png(pixels: torch.Tensor) -> bytes:
    """For a clip of one frame."""
    (frame,) = _frames(pixels)
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


def as_gif(pixels: torch.Tensor, fps: float) -> bytes:
    images = [Image.fromarray(frame) for frame in _frames(pixels)]
    for image in images:
        image.thumbnail((_GIF_SIDE, _GIF_SIDE))
    file = io.BytesIO()
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=1000 / fps, loop=0)
    return file.getvalue()
