"""The end of a run: the last validation and checkpoint, and the final model."""

import logging
from pathlib import Path

from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.checkpoint.store import readable
from dstrainer.errors import TrainingError, UserError
from dstrainer.export.options import ExportOptions
from dstrainer.export.to_safetensors import export_safetensors
from dstrainer.training.state import Run

logger = logging.getLogger(__name__)


def wrap_up(run: Run) -> None:
    """Call once the last checkpoint has been started."""
    step = run.progress.step
    run.saver.finish()
    if run.config.checkpoint.enabled and run.is_finished:
        _write_final_models(run)
    if run.saver.uploader:
        run.saver.uploader.drain()
    # No rank leaves before all have saved: a launcher kills the others when one exits with a status other than 0.
    run.world.barrier()
    if run.is_finished:
        logger.info("Finished at step %d.", step)
    else:
        advice = "Run the same command to go on." if run.preempted_by else "Run again without it to go on."
        advice = advice if run.config.checkpoint.enabled else "Nothing was saved: --checkpoint.enabled is false."
        logger.info("Stopped at step %d by %s. %s", step, run.preempted_by or "--stop_at_step", advice)


def _write_final_models(run: Run) -> None:
    path = run.folder.checkpoint_dir.checkpoint(run.progress.step)
    try:
        checkpoint = run.store.open_step(run.progress.step)
        with readable(checkpoint), run.world.sharing_errors():
            if run.world.is_main:
                _export(checkpoint, run.folder.finals)
    except UserError as error:
        raise TrainingError(
            f"Training is done and saved in {path}, but the final model was not written. {error}"
        ) from error


def _export(checkpoint: Checkpoint, finals: dict[str, Path]) -> None:
    export_safetensors(checkpoint, finals["model"], ExportOptions(force=True), same_model=True)
    if checkpoint.has_ema:
        export_safetensors(checkpoint, finals["ema"], ExportOptions(weights="ema", force=True), same_model=True)
    elif finals["ema"].exists():
        logger.warning("%s is from an earlier step, since this run keeps no average.", finals["ema"])
