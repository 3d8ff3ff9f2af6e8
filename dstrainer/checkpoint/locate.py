"""Open whatever checkpoint or weights a user's path or URL names."""

import logging
import posixpath
from pathlib import Path

from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir, step_of
from dstrainer.checkpoint.formats.deepspeed.find import open_deepspeed
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, shard_name
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.location import Location
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.mirror import Mirror
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)


def open_source(path: Location) -> Source:
    """Open a checkpoint (dstrainer's or DeepSpeed's), the newest one in a folder or a mirror, or plain weights."""
    if isinstance(path, str):
        return _open_mirrored(path)
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a checkpoint, a folder of them or a run's folder.")
    source = _open_native(path) or open_deepspeed(path) or open_weights(path)
    if source is None:
        raise UserError(
            f"{path} holds no checkpoint and no weights. Give a checkpoint (such as checkpoints/step-00000100 or "
            "global_step100), a folder of them or a run's folder."
        )
    return source


def _open_mirrored(url: str) -> Checkpoint:
    parent, name = posixpath.split(url)
    named = step_of(name)
    mirror = Mirror(url if named is None else parent)
    try:
        steps = [step for step in mirror.steps() if named in (None, step)]
    except OSError as error:
        raise UserError(
            f"{url} cannot be read: {error.strerror or error}. Check the URL and the credentials."
        ) from None
    if not steps:
        raise UserError(f"{url} holds no whole checkpoint. Give the URL of --checkpoint.mirror, or of a step in it.")
    checkpoint = mirror.open(steps[0])
    checkpoint.check_complete()
    return checkpoint


def _open_native(path: Path) -> Checkpoint | None:
    folder: Path | None = path
    if not _is_native(path):
        folder = _newest_in(path) or _newest_in(path / FOLDER_NAME)
    if folder is None:
        return None
    checkpoint = Checkpoint.open(folder)
    checkpoint.check_complete()
    return checkpoint


def _is_native(folder: Path) -> bool:
    return (folder / INDEX_NAME).is_file() or (folder / shard_name("master", 0)).is_file()


def _newest_in(path: Path) -> Path | None:
    """The newest checkpoint with an index, or else the newest without one, whose damage the caller then reports."""
    checkpoint_dir = CheckpointDir(path)
    folders = [checkpoint_dir.checkpoint(step) for step in checkpoint_dir.steps()]
    for number, folder in enumerate(folders):
        if (folder / INDEX_NAME).is_file():
            for incomplete in folders[:number]:
                logger.warning("Passing over %s, which has no %s.", incomplete, INDEX_NAME)
            return folder
    return next(filter(_is_native, folders), None)
