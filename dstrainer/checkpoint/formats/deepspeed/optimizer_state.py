"""Adam's moments in the state that an optimizer saved for one flat partition."""

from typing import Any

import torch

from dstrainer.checkpoint.formats.flat_source import Reader, reader_of

# bitsandbytes used the larger blocks until 0.44.
_BNB_BLOCKS = (256, 2048)
# Optimizers that use Adam's names for other things: CAME and Adafactor, and AMSGrad.
_NOT_ADAM = {"RMS", "max_exp_avg_sq"}


def no_moment(start: int, stop: int) -> torch.Tensor:
    """Read a moment from before the first update: zeros."""
    return torch.zeros(stop - start)


def moment_readers(state: dict[str, Any], numel: int) -> tuple[Reader, Reader] | None:
    """Readers for the first and second moment. None unless the state is Adam's and covers `numel` elements."""
    state = state | state.get("__bnb_optimizer_quant_state__", {})
    if _NOT_ADAM & state.keys():
        return None
    first_name, second_name = ("state1", "state2") if "state1" in state else ("exp_avg", "exp_avg_sq")
    first = _moment_reader(state, first_name, numel)
    second = _moment_reader(state, second_name, numel)
    if first is None or second is None:
        return None
    return first, second


def _moment_reader(state: dict[str, Any], name: str, numel: int) -> Reader | None:
    values = state.get(name)
    if not isinstance(values, torch.Tensor) or values.ndim != 1 or len(values) < numel:
        return None
    if values.is_floating_point():
        return reader_of(values)
    # bitsandbytes keeps the codes in state1 and state2, with their levels and scales under the same number.
    number = name[-1]
    levels = state.get(f"qmap{number}")
    scales = state.get(f"absmax{number}")
    if levels is None or scales is None:
        return None
    fitting = [size for size in _BNB_BLOCKS if len(scales) == -(-len(values) // size)]
    if not fitting:
        return None
    block = fitting[0]

    def decode(start: int, stop: int) -> torch.Tensor:
        first_block = start // block
        stop_block = -(-stop // block)
        scale = scales[first_block:stop_block].repeat_interleave(block)
        return levels[values[start:stop].int()] * scale.narrow(0, start % block, stop - start)

    return decode
