"""Fill a rank's fragments from a source, reading only the ranges that they cover."""

from collections.abc import Iterable, Mapping

import torch

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.load.match_names import windows
from dstrainer.checkpoint.source import Source
from dstrainer.distributed.host_group import HostGroup
from dstrainer.optim.moments import is_elementwise
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.values import Values


def load_range(target: Values, offset: int, source: Source, stored_key: str, *, ema: bool = False) -> None:
    """Fill an array with the stored elements from `offset` on, one window at a time."""
    for start, stop in windows(offset, offset + target.length):
        target.write(start - offset, source.read(stored_key, start, stop, ema=ema))


def load_masters(fragments: Iterable[Fragment], source: Source, pairs: Mapping[str, str], *, ema: bool = False) -> None:
    """Fill the fragments' master weights. `pairs` gives the stored key for each live key that has one."""
    for fragment in fragments:
        if fragment.key in pairs:
            load_range(fragment.master, fragment.offset, source, pairs[fragment.key], ema=ema)


def load_buffers(
    buffers: Mapping[str, torch.Tensor], source: Source, pairs: Mapping[str, str], world: HostGroup
) -> None:
    """Fill the buffers. At the world size that saved them each rank gets its own back; otherwise all get rank 0's."""
    for key, buffer in buffers.items():
        if key not in pairs or not buffer.numel():
            continue
        stored_key = pairs[key]
        has_rank_copies = source.world_size == world.size and source.tensors[stored_key].role == "buffer"
        if isinstance(source, Checkpoint) and has_rank_copies:
            values = source.read_buffer(stored_key, world.rank)
        else:
            values = source.read(stored_key, 0, buffer.numel())
        buffer.detach().copy_(values.view(buffer.shape))


def load_moments(fragments: Iterable[Fragment], source: Source, pairs: Mapping[str, str]) -> None:
    """Fill the fragments' optimizer state. That of a fragment without a pair is zeroed."""
    for fragment in fragments:
        moments = fragment.moments
        assert moments is not None
        if not is_elementwise(moments.encoding):
            # Its factored state cannot be read in parts.
            ranges = [(fragment.offset, fragment.stop)]
        else:
            ranges = windows(fragment.offset, fragment.stop)
        for start, stop in ranges:
            window = moments.read(start, stop)
            if fragment.key in pairs:
                window.fill(source.read_moments(pairs[fragment.key], start, stop))
            else:
                for tensor in window.tensors.values():
                    tensor.zero_()
            moments.write(window)
