"""Errors that are reported as one message, without a traceback."""

from pathlib import Path


class UserError(Exception):
    """A mistake that the user can correct. The message names the option, file, line or tensor, and the remedy."""


class DamagedCheckpointError(UserError):
    """A checkpoint whose files are missing, cut or altered."""


class UnreadableSample(UserError):
    """Raised by a data set for one sample, which the run replaces. The message names the file and the cause."""


class TrainingError(Exception):
    """A run that cannot go on for a known reason, such as a full disk or gradients that stay non-finite."""


def require(holds: object, option: str, value: object, requirement: str) -> None:
    if not holds:
        raise UserError(f"--{option} is {value!r}; it must be {requirement}.")


def unreadable(path: Path | str, error: OSError) -> UserError:
    """Only a file that is gone counts as damage: a passing fault must not roll a run back."""
    if isinstance(error, FileNotFoundError):
        return DamagedCheckpointError(f"{path} is missing. Restore it from a copy, or use another checkpoint.")
    return UserError(f"{path} cannot be read: {error.strerror or error}. Try again, or name another checkpoint.")
