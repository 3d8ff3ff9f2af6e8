"""Match the files of a folder of masks or control videos to the clips whose names they have."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePath

from dstrainer.data.folders import list_files
from dstrainer.data.video.rows import IMAGE_SUFFIXES, Row, is_media, normalize_name
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)


def with_masks_from(folder: Path, rows: Sequence[Row]) -> list[Row]:
    """The rows with their masks from that folder. It may lie among the clips, so rows within it are dropped."""
    resolve = cache(Path.resolve)
    clips = [row for row in rows if not resolve(Path(row.files["video"]).parent).is_relative_to(resolve(folder))]
    files = [file for file in list_files(folder, skip_unreadable=True) if is_media(file)]
    masks = pair_by_name(folder, files, {row.files["video"]: row.name for row in clips})
    if not masks:
        raise UserError(f"{folder} has no mask that is named like a clip. The mask of a.mp4 is a.png or a.mp4.")
    return [replace(row, mask=masks.get(row.files["video"])) for row in clips]


def pair_by_name(folder: Path, files: Sequence[Path], clips: Mapping[str, str]) -> dict[str, str]:
    """From the paths of clips to those of their pairs among the folder's files. `clips` has each one's name by path.

    The pair of `more/a.mp4` is `more/a.*` or a folder of frames `more/a`; or else `a.*`, if no other clip is an `a`.
    """
    by_name = _by_name(folder, files)
    stem_counts = Counter(PurePath(name).stem for name in clips.values())
    pairs = {}
    for clip, name in clips.items():
        path = PurePath(normalize_name(name))
        keys = [path, path.parent / path.stem]
        if stem_counts[PurePath(name).stem] == 1:
            keys += [PurePath(path.name), PurePath(path.stem)]
        found = next((by_name[key] for key in keys if key in by_name), [])
        if len(found) > 1:
            raise UserError(f"Both {found[0]} and {found[1]} are named like {clip}. Keep one.")
        if found:
            pairs[clip] = str(found[0])
    _warn_of_unpaired(folder, files, set(pairs.values()))
    return pairs


def _by_name(folder: Path, files: Sequence[Path]) -> dict[PurePath, list[Path]]:
    """The files by their names within the folder, with and without the suffix; and the folders of frames."""
    by_name: dict[PurePath, list[Path]] = defaultdict(list)
    frame_folders = {}
    for file in files:
        name = PurePath(normalize_name(str(file.relative_to(folder))))
        by_name[name].append(file)
        by_name[name.with_suffix("")].append(file)
        if file.suffix.lower() in IMAGE_SUFFIXES and file.parent != folder:
            frame_folders[name.parent] = [file.parent]
    return frame_folders | by_name


def _warn_of_unpaired(folder: Path, files: Sequence[Path], used: set[str]) -> None:
    unpaired = [file for file in files if str(file) not in used and str(file.parent) not in used]
    if unpaired:
        logger.warning(
            "%s: %d of %d files are named like no clip, and are not used, such as %s. Name each as its clip.",
            folder,
            len(unpaired),
            len(files),
            unpaired[0].relative_to(folder),
        )
