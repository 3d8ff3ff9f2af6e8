"""The memory of a task's frozen encoders, for `dstrainer plan`."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Shape
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.models.video.vae import Vae
from dstrainer.plan.encoder_memory import EncoderMemory
from dstrainer.plan.fake_tensor_tracker import FakeTensorTracker

# The VAE takes a latent frame at a time, and from the third on each needs the same memory.
_TRACED_LATENT_FRAMES = 3
# The fp32 copies of a whole clip that exist at once. The encoder's input is cast, or joined to patches.
_ENCODED_COPIES = 2
# Tiles overlap, and are joined in two steps.
_DECODED_COPIES = 2
_DECODED_COPIES_WITH_TILES = 5
_CHANNELS = 3

# A search asks for the same trace many times.
_traced_peaks: dict[str, int] = {}


def memory_of(uses: Mapping[FrozenEncoder, int], staying: Sequence[FrozenEncoder]) -> EncoderMemory:
    """`uses` has each encoder with the bytes that it works in. Those not in `staying` leave the device between uses."""
    resident = 0
    offloaded = 0
    working = 0
    for encoder, working_bytes in uses.items():
        weights = encoder.device_bytes()
        if encoder in staying:
            resident += weights
            working = max(working, working_bytes)
        else:
            offloaded += weights
            working = max(working, weights + working_bytes)
    return EncoderMemory(resident, working, offloaded)


def pixel_bytes(shape: Shape) -> int:
    """The size of a clip as the loader gives it."""
    return _CHANNELS * math.prod(shape)


def encoding_bytes(vae: Vae, shape: Shape) -> int:
    """What the VAE holds beside its weights while it encodes clips of this shape."""
    piece = _traced_piece(vae, shape)
    peak = _peak_bytes(vae, vae.encode, (vae.batch_size, _CHANNELS, *piece))
    return peak + vae.batch_size * _ENCODED_COPIES * torch.float32.itemsize * pixel_bytes(shape)


def decoding_bytes(vae: Vae, shape: Shape) -> int:
    """The same while it decodes one sample video."""
    peak = _peak_bytes(vae, vae.decode, (1, *vae.latent_shape(*_traced_piece(vae, shape))))
    copies = _DECODED_COPIES_WITH_TILES if vae.tile else _DECODED_COPIES
    return peak + copies * torch.float32.itemsize * pixel_bytes(shape)


def _traced_piece(vae: Vae, shape: Shape) -> Shape:
    """The first frames of one tile."""
    frames, height, width = shape
    frames = min(frames, 1 + (_TRACED_LATENT_FRAMES - 1) * vae.temporal_stride)
    return frames, min(height, vae.tile or height), min(width, vae.tile or width)


def _peak_bytes(vae: Vae, method: Callable[[Tensor], Tensor], input_shape: tuple[int, ...]) -> int:
    key = repr((vae.component.config, vae.dtype, method.__name__, input_shape))
    if key not in _traced_peaks:
        tracker = FakeTensorTracker()
        fake = tracker.fake_like(torch.empty(input_shape, device="meta"))
        with torch.no_grad(), tracker:
            method(fake)
        _traced_peaks[key] = tracker.take_peak().without_offload
    return _traced_peaks[key]
