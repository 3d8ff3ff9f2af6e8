"""From a path that a user gives to the source that it means."""

import logging
from pathlib import Path

from dstrainer.checkpoint.directory import FOLDER_NAME, CheckpointDir, step_of
from dstrainer.checkpoint.formats.deepspeed.find import open_deepspeed
from dstrainer.checkpoint.formats.native.index import INDEX_NAME, shard_name
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.source import Source
from dstrainer.checkpoint.storage.mirror import Mirror, is_url
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)


def open_source(path: Path) -> Source:
    """A checkpoint, ours or DeepSpeed's; the newest one in a folder of them or in a run's folder; or plain weights."""
    if is_url(path):
        return _open_mirrored(path)
    path = path.expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a checkpoint, a folder of them or a run's folder.")
    source = _open_ours(path) or open_deepspeed(path) or open_weights(path)
    if source is None:
        raise UserError(
            f"{path} holds no checkpoint and no weights. Give a checkpoint (such as checkpoints/step-00000100 or "
            "global_step100), a folder of them or a run's folder."
        )
    return source


def _open_mirrored(url: Path) -> Checkpoint:
    named = step_of(url.name)
    mirror = Mirror(url if named is None else url.parent)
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


def _open_ours(path: Path) -> Checkpoint | None:
    folder = path if _is_ours(path) else _newest(CheckpointDir(path)) or _newest(CheckpointDir(path / FOLDER_NAME))
    if folder is None:
        return None
    checkpoint = Checkpoint.open(folder)
    checkpoint.check_complete()
    return checkpoint


def _is_ours(folder: Path) -> bool:
    return (folder / INDEX_NAME).is_file() or (folder / shard_name("master", 0)).is_file()


def _newest(checkpoint_dir: CheckpointDir) -> Path | None:
    folders = [checkpoint_dir.checkpoint(step) for step in checkpoint_dir.steps()]
    for number, folder in enumerate(folders):
        if (folder / INDEX_NAME).is_file():
            for incomplete in folders[:number]:
                logger.warning("Passing over %s, which has no %s.", incomplete, INDEX_NAME)
            return folder
    return next(filter(_is_ours, folders), None)
