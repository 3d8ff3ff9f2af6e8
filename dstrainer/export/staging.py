"""Make an export appear whole or not at all: write it into a hidden folder, then move it into place."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

from dstrainer.errors import UserError
from dstrainer.export.replacement import ENTRY_POINT, Replacement
from dstrainer.utils.atomic_files import flush

_PARTIAL = ".export-partial"
# It is in the target while files there are removed and moved in.
_REPLACING = ".export-replacing"


@contextlib.contextmanager
def staged(out: Path, *, force: bool, protected: Iterable[Path], same_model: bool = False) -> Iterator[Path]:
    """Yield a folder to write into, whose content is in `out` after the block. No `protected` file is replaced.

    `same_model` says that `out` can hold only other weights of this model, so that what lies beside them still fits.
    """
    with _explaining_errors(out):
        target = out.resolve()
        _check_target(out, force)
        # The name is fixed, so that the next export removes what a killed one left.
        staging = target / _PARTIAL if target.exists() else _staging_beside(target)
        with _created_parents(staging), _locked_and_empty(staging, out):
            yield staging
            _publish(staging, target, Replacement(list(protected), same_model, (target / _REPLACING).exists()))


@contextlib.contextmanager
def staged_file(out: Path, *, force: bool, protected: Iterable[Path]) -> Iterator[Path]:
    """Yield a path to write, which is the safetensors file `out` after the block. No `protected` file is replaced."""
    with _explaining_errors(out):
        target = out.resolve()
        _check_target_file(out, force, protected)
        staging = _staging_beside(target)
        with _created_parents(staging), _locked_and_empty(staging, out):
            # ComfyUI lists every .safetensors below its folders, so an unfinished one must not have that ending.
            partial = staging / "partial"
            yield partial
            partial.replace(target)
            flush(target.parent)


@contextlib.contextmanager
def _explaining_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. Export to a place that is writable and has room."
        ) from error


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that is on the disk when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_stream(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Write a large file. A thread keeps flushing it, so that the disk works while the next parts are made."""
    with new_file(path) as file, ThreadPoolExecutor(1) as disk:
        flushing = disk.submit(os.fdatasync, file.fileno())
        for part in parts:
            file.write(part)
            if flushing.done():
                flushing.result()
                flushing = disk.submit(os.fdatasync, file.fileno())
        # The system reports a failed write only once, so no result may go unseen.
        flushing.result()


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        with new_file(inside(folder, name)) as file:
            file.write(data)


def inside(folder: Path, name: str) -> Path:
    """Join a name that was read from a checkpoint to `folder`, and refuse one that leads out of it."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"The checkpoint names a file {name!r} that would lie outside the output folder. Rename it.")
    return folder / name


def _staging_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}{_PARTIAL}")


def _check_target(out: Path, force: bool) -> None:
    if out.is_dir():
        if not force and any(path.name not in (_PARTIAL, _REPLACING) for path in out.iterdir()):
            raise UserError(f"{out} is not empty. Choose another folder, or pass --force to replace the model in it.")
    elif out.exists():
        raise UserError(f"{out} is a file, but an export is a folder. Choose another name.")
    elif out.suffix == ".safetensors":
        raise UserError(f"{out} is the name of a file, but an export is a folder. Try {out.with_suffix('')}.")


def _check_target_file(out: Path, force: bool, protected: Iterable[Path]) -> None:
    if out.is_dir() or out.suffix != ".safetensors":
        raise UserError(f"This export is one file, whose name ends in .safetensors. Try {out / 'model.safetensors'}.")
    if any(file.resolve() == out.resolve() for file in protected):
        raise UserError(f"The export would replace {out}, which it is made from. Choose another name.")
    if out.exists() and not force:
        raise UserError(f"{out} exists. Choose another name, or pass --force to replace it.")


@contextlib.contextmanager
def _created_parents(path: Path) -> Iterator[None]:
    """Create the missing parents of `path`, and remove them again if the block fails."""
    created = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for parent in created:
                parent.rmdir()
        raise


@contextlib.contextmanager
def _locked_and_empty(staging: Path, out: Path) -> Iterator[None]:
    """Create and lock the staging folder, empty it, and remove it after the block."""
    staging.mkdir(exist_ok=True)
    with _descriptor(staging) as descriptor:
        # Some network file systems cannot lock a folder.
        with contextlib.suppress(OSError):
            if not lock_descriptor(descriptor, blocking=False):
                raise UserError(f"Another export is writing {out}. Wait for it, or choose another folder.")
        try:
            for leftover in staging.iterdir():
                _remove(leftover)
            yield
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _publish(staging: Path, target: Path, replacement: Replacement) -> None:
    """Move the export into place, in an order that never lets a loader find parts of two models."""
    for folder in staging.glob("**/"):
        flush(folder)
    if staging.parent != target:
        staging.rename(target)
        flush(target.parent)
        return
    stale, moves = replacement.plan(staging, target)
    whole_models = {new for _, new in moves if new.suffix == ".safetensors" and _is_entry_point(new)}
    # An entry point that is the whole model is exchanged in one step, unless the files beside it change too.
    if not replacement.same_model and _changes_other_files(stale, moves, whole_models):
        whole_models = set()
    (target / _REPLACING).touch()
    # Entry points are removed first, and moved in last.
    for path in sorted(set(stale) - whole_models, key=lambda path: not _is_entry_point(path)):
        _remove(path)
    for old, new in sorted(moves, key=lambda move: _is_entry_point(move[1])):
        old.replace(new)
    (target / _REPLACING).unlink()
    for folder in {new.parent for _, new in moves}:
        flush(folder)
    shutil.rmtree(_staging_beside(target), ignore_errors=True)


def _changes_other_files(stale: list[Path], moves: list[tuple[Path, Path]], whole_models: set[Path]) -> bool:
    if set(stale) - whole_models:
        return True
    for old, new in moves:
        if new not in whole_models and not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
            return True
    return False


def _is_entry_point(path: Path) -> bool:
    return ENTRY_POINT.fullmatch(path.name) is not None


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


@contextlib.contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
