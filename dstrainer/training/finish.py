"""The end of a run: its final model, and its last words."""

import logging

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.store import CheckpointStore, readable
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError
from dstrainer.export.options import ExportOptions
from dstrainer.export.to_safetensors import export_safetensors
from dstrainer.training.output_dir import OutputDir
from dstrainer.training.progress import Progress

logger = logging.getLogger(__name__)


def write_final_models(step: int, store: CheckpointStore, folder: OutputDir, world: HostGroup) -> None:
    """Export the checkpoint of that step, which must be committed. Call on all ranks."""
    try:
        checkpoint = store.open_step(step)
        with readable(checkpoint), world.sharing_errors():
            if world.is_main:
                _export(checkpoint, folder)
    except UserError as error:
        path = folder.checkpoint_dir.checkpoint(step)
        raise TrainingError(
            f"Training is done and saved in {path}, but the final model was not written. {error}"
        ) from error


def announce_end(progress: Progress, stop_reason: str | None) -> None:
    if progress.is_finished:
        logger.info("Finished at step %d.", progress.step)
        return
    if not progress.config.checkpoint.enabled:
        advice = "Nothing was saved: --checkpoint.enabled is false."
    elif stop_reason:
        advice = "Run the same command to go on."
    else:
        advice = "Run again without it to go on."
    logger.info("Stopped at step %d by %s. %s", progress.step, stop_reason or "--stop_at_step", advice)


def _export(checkpoint: Checkpoint, folder: OutputDir) -> None:
    finals = folder.finals
    export_safetensors(checkpoint, finals["model"], ExportOptions(force=True), same_model=True)
    if checkpoint.has_ema:
        export_safetensors(checkpoint, finals["ema"], ExportOptions(weights="ema", force=True), same_model=True)
    elif finals["ema"].exists():
        logger.warning("%s is from an earlier step, since this run keeps no EMA.", finals["ema"])
