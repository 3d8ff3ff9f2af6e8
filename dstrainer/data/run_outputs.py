"""Keep what runs write out of a data set, when their folder lies inside the data's."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

logger = logging.getLogger(__name__)

_IN_A_RUN = re.compile(
    r"checkpoints|final|final-ema|tensorboard|profile|wandb|train\.log|STOP|SAVE"
    r"|metrics(\.discarded)?\.jsonl|config(\.resolved(-\d+)?)?\.yaml|ds_config(\.resolved(-\d+)?)?\.json"
)
# As a mirror has them.
_CHECKPOINT = re.compile(r"step-\d{8,}")


def without_run_outputs(folder: Path, names: Collection[str]) -> list[str]:
    """`names` are all of the folder's entries. A run's folder is known by its lock, or by its log and record."""
    is_run = ".lock" in names or ("train.log" in names and "config.yaml" in names)
    outputs = {name for name in names if is_run and _IN_A_RUN.fullmatch(name)}
    # Users call their own folders of clips so too.
    is_of_samples = folder.name == "samples" and (folder.parent / "train.log").exists()
    outputs |= {name for name in names if is_of_samples and (name == "preview" or _CHECKPOINT.fullmatch(name))}
    outputs |= {name for name in names if _CHECKPOINT.fullmatch(name) and any((folder / name).glob("master-*"))}
    if outputs:
        logger.info("%s holds a run, so these are not read as data: %s.", folder, ", ".join(sorted(outputs)))
    return [name for name in names if name not in outputs]
