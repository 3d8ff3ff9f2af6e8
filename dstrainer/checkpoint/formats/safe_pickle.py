"""Open files of `torch.save` without running their code, and without importing DeepSpeed for its classes."""

import enum
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dstrainer.errors import DamagedCheckpointError, UserError


class _Attributes:
    """Takes the place of an object that is only a bag of attributes."""


class _Stage(enum.IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3


def _stage_by_name(owner: object, name: str) -> _Stage:
    """Stand in for getattr, since some releases of Python 3.11 pickle an enum's member as a call of it."""
    if owner is not _Stage:
        raise ValueError("GLOBAL builtins.getattr is allowed for ZeroStageEnum only")
    return _Stage[name]


class _NumpyType:
    """Takes the place of a numpy.dtype, and keeps only its type code."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # The byte order.


def _numpy_scalar(kind: _NumpyType, data: bytes) -> Any:
    """Decode a NumPy scalar. A schedule that is written with NumPy leaves them in the optimizer's groups."""
    return np.frombuffer(data, kind.code).item()


_STAND_INS: list[Any] = [
    (_Stage, "deepspeed.runtime.zero.config.ZeroStageEnum"),
    (_stage_by_name, "builtins.getattr"),
    (_Attributes, "deepspeed.runtime.fp16.loss_scaler.LossScaler"),
    (_Attributes, "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler"),
    (_Attributes, "deepspeed.utils.tensor_fragment.fragment_address"),
    (_NumpyType, "numpy.dtype"),
    (_numpy_scalar, "numpy.core.multiarray.scalar"),
    (_numpy_scalar, "numpy._core.multiarray.scalar"),
]


def load_pickle(path: Path) -> Any:
    """Load a file of torch.save. Its tensors are memory-mapped, unless it has the older format that is no archive."""
    try:
        with torch.serialization.safe_globals(_STAND_INS), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=_is_archive(path))
    # A damaged pickle can fail in any way at all.
    except Exception as error:
        raise _explain(path, error) from error


def check_whole(path: Path) -> None:
    """Raise if the file is missing or cut. A whole archive is not parsed for that."""
    if not zipfile.is_zipfile(path):
        load_pickle(path)


def verify_pickle(path: Path) -> None:
    """Read every byte, and compare with the archive's checksums."""
    try:
        if not _is_archive(path):
            load_pickle(path)
            return
        with zipfile.ZipFile(path) as archive:
            # torch can be told to leave the checksums out, and then writes zeros.
            altered = archive.testzip() if any(record.CRC for record in archive.infolist()) else None
    except (OSError, zipfile.BadZipFile) as error:
        raise _explain(path, error) from error
    if altered:
        raise DamagedCheckpointError(f"{path} is damaged: {altered} fails its checksum. Restore it from a copy.")


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _explain(path: Path, error: Exception) -> UserError:
    """Turn a failure to load into a message with a remedy."""
    if isinstance(error, OSError) and error.filename:
        return DamagedCheckpointError(f"Cannot read {path}: {error.strerror}. Restore it from a copy.")
    if needed := re.search(r"GLOBAL (\S+)", str(error)):
        return UserError(
            f"{path} holds an object of {needed[1]}, and opening that could run code. If you trust the file, open it "
            "with torch.load(weights_only=False), delete that entry and save it again."
        )
    if "not in the zipfile format" in str(error):
        return UserError(
            f"{path} is no archive of torch.save, and torch {torch.__version__} opens nothing else safely. If it is a "
            "file from before torch 1.6 that you trust, open it with torch.load(weights_only=False) and save it again."
        )
    if "unable to mmap" in str(error):
        return UserError(f"Cannot map {path} into memory ({error}). Raise the limit, or copy it to a local disk.")
    return DamagedCheckpointError(f"{path} is cut short or is not a file of torch.save. Restore it from a copy.")
