"""Keep what runs write out of a data set, when their folder lies inside the data's."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

logger = logging.getLogger(__name__)

_RUN_ENTRY = re.compile(
    r"checkpoints|final|final-ema|tensorboard|profile|wandb|train\.log|STOP|SAVE"
    r"|metrics(\.discarded)?\.jsonl|config(\.resolved(-\d+)?)?\.yaml|ds_config(\.resolved(-\d+)?)?\.json"
)
# A mirror has these folders without a run around them.
_CHECKPOINT = re.compile(r"step-\d{8,}")


def without_run_outputs(folder: Path, names: Collection[str]) -> list[str]:
    """Drop what a run wrote from `names`, which are all of the folder's entries."""
    steps = {name for name in names if _CHECKPOINT.fullmatch(name)}
    outputs = {name for name in steps if any((folder / name).glob("master-*"))}
    is_run = ".lock" in names or ("train.log" in names and "config.yaml" in names)
    if is_run:
        outputs |= {name for name in names if _RUN_ENTRY.fullmatch(name)}
    # The name alone is not enough: users call their own folders of clips "samples" too.
    if folder.name == "samples" and (folder.parent / "train.log").exists():
        outputs |= steps
        if "preview" in names:
            outputs.add("preview")
    if outputs:
        logger.info("%s holds a run, so these are not read as data: %s.", folder, ", ".join(sorted(outputs)))
    return [name for name in names if name not in outputs]
