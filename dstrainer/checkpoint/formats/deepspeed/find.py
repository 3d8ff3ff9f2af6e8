"""Find DeepSpeed's checkpoints in the folders of DeepSpeed itself, transformers' Trainer, accelerate and Lightning."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from dstrainer.checkpoint.formats.deepspeed.model_states import first_model_file
from dstrainer.checkpoint.formats.deepspeed.universal_reader import PARAMETERS, read_universal
from dstrainer.checkpoint.formats.deepspeed.zero_reader import read_zero
from dstrainer.checkpoint.formats.safe_pickle import load_pickle
from dstrainer.checkpoint.source import Source
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.utils.text_encoding import open_text

log = logging.getLogger(__name__)

# Lightning's is the deepest: lightning_logs/version_0/checkpoints/last.ckpt/checkpoint.
MAX_DEPTH = 5
MAX_FOLDERS = 10_000
_STATE_FILE = re.compile(r".*mp_rank_\d+_(model|optim)_states\.pt|layer_\d+-model.*states\.pt")
_ACCELERATE_MODEL = re.compile(r"pytorch_model(_\d+)?")


def open_deepspeed(path: Path) -> Source | None:
    """The checkpoint at `path`, or the newest whole one below it. None if nothing there is DeepSpeed's."""
    if path.is_file():
        return read_checkpoint(path.parent) if _STATE_FILE.fullmatch(path.name) else None
    saves = _Search(path).saves(path, MAX_DEPTH)
    if not saves:
        return None
    _refuse_several_runs(path, saves)
    source = read_checkpoint(saves[0]) if len(saves) == 1 else _read_newest(saves)
    if source.path != path:
        log.info("Reading %s", source.path)
    return source


class _Search:
    """A search of the folders below `root`, which gives up after MAX_FOLDERS of them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._visited = 0

    def saves(self, folder: Path, depth: int) -> list[Path]:
        """The checkpoint folders at most `depth` levels down. A `latest` file picks one among the saves beside it."""
        files, children = self._list(folder)
        has_states = any(_STATE_FILE.fullmatch(name) for name in files)
        is_universal = "latest_universal" in files and folder / PARAMETERS in children
        if has_states or is_universal:
            return [folder]
        below: list[Path] = []
        if depth:
            for child in children:
                below += self.saves(child, depth - 1)
        own = [save for save in below if save.parent == folder]
        models = [save.name for save in own if _ACCELERATE_MODEL.fullmatch(save.name)]
        if len(models) > 1:
            raise UserError(f"{folder} holds several models ({', '.join(models)}). Name the folder of one of them.")
        if "latest" in files and own:
            deeper = [save for save in below if save not in own]
            return [_named_by_latest(folder, own), *deeper]
        return below

    def _list(self, folder: Path) -> tuple[list[str], list[Path]]:
        """The names of a folder's files, and its subfolders. Both are empty if it cannot be read."""
        self._visited += 1
        if self._visited > MAX_FOLDERS:
            raise UserError(f"{self._root} has over {MAX_FOLDERS} folders to search. Name the checkpoint's own folder.")
        try:
            with os.scandir(folder) as scan:
                entries = {entry.name: entry.is_dir() for entry in scan if not entry.name.startswith(".")}
        except OSError:
            return [], []
        files = [name for name, is_folder in entries.items() if not is_folder]
        children = [folder / name for name, is_folder in entries.items() if is_folder]
        return files, sorted(children)


def _named_by_latest(folder: Path, saves: list[Path]) -> Path:
    latest = folder / "latest"
    try:
        with open_text(latest) as file:
            tag = file.read(4096).strip()
    except (OSError, UnicodeError) as error:
        raise DamagedCheckpointError(f"Cannot read {latest} ({error}). Delete it to use the newest save.") from error
    if folder / tag not in saves:
        raise DamagedCheckpointError(
            f"{latest} names {tag[:100]!r}, which is not a checkpoint in that folder. "
            f"Name one that is there, such as {saves[-1]}."
        )
    return folder / tag


def _refuse_several_runs(path: Path, saves: list[Path]) -> None:
    # Within one run, only the last two levels differ, as in checkpoint-500/global_step500.
    runs = sorted({path.joinpath(*save.relative_to(path).parts[:-2]) for save in saves})
    if len(runs) > 1:
        raise UserError(f"{path} holds the checkpoints of several runs, such as {runs[0]} and {runs[1]}. Name one.")


def _read_newest(saves: list[Path]) -> Source:
    """Read the newest save that is whole, and warn of the damaged ones that were passed over."""
    damage: list[DamagedCheckpointError] = []
    recency = {}
    for save in saves:
        try:
            with reporting_bad_structure(save):
                file = first_model_file(save)
                step = int(load_pickle(file)["global_steps"])
                # At the same step, the original wins over its conversion.
                recency[save] = (step, not _is_universal(save), file.stat().st_mtime)
        except DamagedCheckpointError as error:
            damage.append(error)
    for save in sorted(recency, key=recency.__getitem__, reverse=True):
        try:
            source = read_checkpoint(save)
        except DamagedCheckpointError as error:
            damage.append(error)
            continue
        for passed_over in damage:
            log.warning("Passing over a damaged checkpoint. %s", passed_over)
        return source
    raise damage[0]


def _is_universal(folder: Path) -> bool:
    return (folder / PARAMETERS).is_dir()


def read_checkpoint(folder: Path) -> Source:
    """The checkpoint in just this folder."""
    with reporting_bad_structure(folder):
        return read_universal(folder) if _is_universal(folder) else read_zero(folder)


@contextlib.contextmanager
def reporting_bad_structure(folder: Path) -> Iterator[None]:
    """Turn the errors of an unexpected structure into a DamagedCheckpointError.

    A pickle can hold anything, so the readers take its structure on trust and fail here.
    """
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(
            f"The files in {folder} do not hold what DeepSpeed's save_checkpoint writes ({error!r}). "
            "Check that they are its own, and of release 0.14 or later."
        ) from error
