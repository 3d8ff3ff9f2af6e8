"""The binding to the fused AdamW kernel. It mirrors csrc/kernel.h, and trusts its caller with the pointers."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence

import torch

from dstrainer.errors import UserError

INSTRUCTION_SET_VARIABLE = "DSTRAINER_INSTRUCTION_SET"
# The kernel's number for each dtype.
FORMATS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}
# An output in bf16, with ties rounded away from zero.
BF16_TIES_AWAY = 4

# In the order of the kernel's numbers for them.
_INSTRUCTION_SETS = ("portable", "neon", "avx2", "avx512")
_INTERFACE_VERSION = 3
_LIBRARY = "dstrainer.optim._kernel"
_REMEDY = "Install dstrainer again where there is a C++ compiler; in a checkout, run `pip install -e .`."


class Coefficients(ctypes.Structure):
    """The constants of one AdamW step."""

    _fields_ = (
        ("grad_scale", ctypes.c_float),
        ("beta1", ctypes.c_float),
        ("one_minus_beta1", ctypes.c_float),
        ("beta2", ctypes.c_float),
        ("one_minus_beta2", ctypes.c_float),
        ("weight_factor", ctypes.c_float),
        ("step_size", ctypes.c_float),
        ("eps", ctypes.c_float),
    )


class Segment(ctypes.Structure):
    """One contiguous range of weights to update, with its gradient, its moments and an optional 16-bit output."""

    _fields_ = (
        ("weight", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("exp_avg", ctypes.c_void_p),
        ("exp_avg_sq", ctypes.c_void_p),
        ("exp_avg_scales", ctypes.c_void_p),
        ("exp_avg_sq_scales", ctypes.c_void_p),
        # For split weights, their low halves. See csrc/kernel.h.
        ("low", ctypes.c_void_p),
        ("length", ctypes.c_int64),
        ("grad_format", ctypes.c_int32),
        ("output_format", ctypes.c_int32),
        ("noise_origin", ctypes.c_uint32),
        ("step", ctypes.c_uint32),
        ("coefficients", Coefficients),
    )


def available_instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, the fastest last."""
    return [name for number, name in enumerate(_INSTRUCTION_SETS) if _library().dstrainer_supports(number)]


def instruction_set() -> str:
    """The instruction set that the kernel uses: the fastest, unless DSTRAINER_INSTRUCTION_SET names another."""
    available = available_instruction_sets()
    chosen = os.environ.get(INSTRUCTION_SET_VARIABLE, "").strip().lower() or available[-1]
    if chosen not in available:
        raise UserError(
            f"{INSTRUCTION_SET_VARIABLE} is {chosen!r}, but this processor runs only {', '.join(available)}. "
            "Name one of those, or unset it."
        )
    return chosen


def adamw(segments: Sequence[Segment]) -> None:
    """Update all segments in one call, on as many threads as torch uses."""
    array = (Segment * len(segments))(*segments)
    number = _INSTRUCTION_SETS.index(instruction_set())
    _library().dstrainer_adamw(array, len(segments), number, torch.get_num_threads())


def sum_of_squares(values: torch.Tensor) -> float:
    """Sum the squares of a contiguous host tensor in fp64. The result is the same on any processor and thread count."""
    assert values.is_cpu and values.is_contiguous()
    number = _INSTRUCTION_SETS.index(instruction_set())
    return _library().dstrainer_sum_of_squares(
        values.data_ptr(), FORMATS[values.dtype], values.numel(), number, torch.get_num_threads()
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """Load the compiled kernel, check its version, and declare its functions."""
    spec = importlib.util.find_spec(_LIBRARY)
    if spec is None:
        raise UserError(f"The compiled optimizer kernel ({_LIBRARY}) is missing. {_REMEDY}")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise UserError(f"The compiled optimizer kernel does not load: {error}. {_REMEDY}") from error
    if library.dstrainer_interface_version() != _INTERFACE_VERSION:
        raise UserError(f"{spec.origin} was built from another version of dstrainer. {_REMEDY}")
    library.dstrainer_adamw.argtypes = (ctypes.POINTER(Segment), ctypes.c_int64, ctypes.c_int32, ctypes.c_int32)
    library.dstrainer_adamw.restype = None
    library.dstrainer_sum_of_squares.argtypes = (
        ctypes.c_void_p,
        ctypes.c_int32,
        ctypes.c_int64,
        ctypes.c_int32,
        ctypes.c_int32,
    )
    library.dstrainer_sum_of_squares.restype = ctypes.c_double
    return library
