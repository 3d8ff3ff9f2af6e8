"""Check the options of each data set, and apply them to the rows that a task has read."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dstrainer.data.video.dataset import Part
from dstrainer.data.video.options import Clips, DataSet
from dstrainer.data.video.paired_files import with_masks_from
from dstrainer.data.video.rows import Row
from dstrainer.errors import UserError, require

logger = logging.getLogger(__name__)

# Each repeat of a row is an entry in memory.
_MAX_REPEATED_ROWS = 10_000_000


def as_list(data: str | list[DataSet] | None) -> list[DataSet]:
    if not data:
        return []
    return [DataSet(path=data)] if isinstance(data, str) else list(data)


def check(data_sets: Sequence[DataSet], option: str) -> None:
    """`option` is "data" or "val_data"."""
    has_weights = any(data_set.weight is not None for data_set in data_sets)
    for data_set in data_sets:
        weight = data_set.weight
        require(weight is None or 0 < weight < math.inf, f"task.{option}.weight", weight, "above 0")
        repeats = data_set.repeats
        repeats_option = f"task.{option}.repeats"
        require(isinstance(repeats, int) and repeats >= 1, repeats_option, repeats, "1 or more")
        if repeats > 1:
            require(option == "data", repeats_option, repeats, "1, since validation counts each sample once")
            require(not has_weights, repeats_option, repeats, "1 where there are weights, which alone set the shares")
        masks = data_set.masks
        is_folder = isinstance(masks, str) and masks and _absolute(masks).is_dir()
        require(isinstance(masks, bool) or is_folder, f"task.{option}.masks", masks, "a folder, true or false")


def apply(data_set: DataSet, part: Part, clips: Clips, run_version: int, *, training: bool) -> Part:
    """The part with its final rows."""
    if data_set.latents and not part.latents:
        logger.warning("Only UnifiedVideoFlow reads `latents`, so %s is not used.", data_set.latents)
    has_clips = part.columns and not part.latents
    if not has_clips:
        _refuse_options_of_clips(data_set, part, clips)
    rows = _with_masks(data_set, part.rows)[: clips.max_samples]
    if has_clips and run_version < 3:
        # Those versions left out folders of frames.
        rows = [row for row in rows if not any(map(os.path.isdir, row.files.values()))] or rows
    return replace(part, rows=_repeated(rows, data_set.repeats, part) if training else rows)


def _with_masks(data_set: DataSet, rows: list[Row]) -> list[Row]:
    if isinstance(data_set.masks, str):
        return with_masks_from(_absolute(data_set.masks), rows)
    return rows if data_set.masks else without_masks(rows)


def without_masks(rows: list[Row]) -> list[Row]:
    return [replace(row, mask=None) if row.mask else row for row in rows]


def _repeated(rows: list[Row], repeats: int, part: Part) -> list[Row]:
    count = repeats * sum(row.repeats for row in rows)
    if count == len(rows):
        return rows
    if part.latents:
        raise UserError(f"The latents of {part.path} go by row number, so it cannot have repeats. Give it a weight.")
    if count > _MAX_REPEATED_ROWS:
        raise UserError(
            f"The repeats of {part.path} make {count:,} rows, and the limit is {_MAX_REPEATED_ROWS:,}. "
            "Give a weight instead."
        )
    return [row for row in rows for _ in range(repeats * row.repeats)]


def _refuse_options_of_clips(data_set: DataSet, part: Part, clips: Clips) -> None:
    """Prompts alone, and latents that were encoded elsewhere, cannot be cut."""
    are_given = {
        "its num_frames": data_set.num_frames,
        "its height": data_set.height,
        "its width": data_set.width,
        "its masks": isinstance(data_set.masks, str),
        "--task.clips.cuts": clips.cuts > 1,
        "--task.clips.frame_buckets": clips.frame_buckets,
    }
    for option, is_given in are_given.items():
        if is_given:
            content = "latents" if part.latents else "only prompts"
            raise UserError(f"{part.path} has {content}, and no clips to cut. Leave out {option}.")


def _absolute(folder: str) -> Path:
    return Path(folder).expanduser().absolute()
