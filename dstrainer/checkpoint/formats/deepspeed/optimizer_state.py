"""Adam's moments in the state that an optimizer saved for one flat partition."""

from typing import Any

import torch

from dstrainer.checkpoint.formats.flat_source import Reader, reader_of

# bitsandbytes used the larger blocks until 0.44.
_BNB_BLOCKS = (256, 2048)
# Optimizers that use Adam's names for other things: CAME and Adafactor, and AMSGrad.
_NOT_ADAM = {"RMS", "max_exp_avg_sq"}


def no_moment(start: int, stop: int) -> torch.Tensor:
    """A moment before the first update."""
    return torch.zeros(stop - start)


def moment_readers(state: dict[str, Any], numel: int) -> tuple[Reader, Reader] | None:
    """None unless the state is Adam's and covers `numel` elements."""
    state = state | state.get("__bnb_optimizer_quant_state__", {})
    if _NOT_ADAM & state.keys():
        return None
    names = ("state1", "state2") if "state1" in state else ("exp_avg", "exp_avg_sq")
    first, second = (_moment_reader(state, name, numel) for name in names)
    return (first, second) if first and second else None


def _moment_reader(state: dict[str, Any], name: str, numel: int) -> Reader | None:
    values = state.get(name)
    if not isinstance(values, torch.Tensor) or values.ndim != 1 or len(values) < numel:
        return None
    if values.is_floating_point():
        return reader_of(values)
    levels, scales = state.get(f"qmap{name[-1]}"), state.get(f"absmax{name[-1]}")
    if levels is None or scales is None:
        return None
    block = next((size for size in _BNB_BLOCKS if len(scales) == -(-len(values) // size)), None)
    if block is None:
        return None

    def decode(start: int, stop: int) -> torch.Tensor:
        scale = scales[start // block : -(-stop // block)].repeat_interleave(block)
        return levels[values[start:stop].int()] * scale.narrow(0, start % block, stop - start)

    return decode
