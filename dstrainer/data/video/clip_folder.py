"""Tell a folder's clips from what lies among them: manifests, captions, masks, control videos and single frames."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath

from dstrainer.data.csv_rows import column_name
from dstrainer.data.folders import list_files
from dstrainer.data.video.caption_map import CAPTION_MAP, opening_of, read_caption_map
from dstrainer.data.video.captions import TextReader
from dstrainer.data.video.paired_files import pair_by_name
from dstrainer.data.video.rows import (
    CONTROL_NAMES,
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    Row,
    caption_beside,
    is_media,
    normalize_name,
)
from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl"}
_NOTE_SUFFIXES = {"", ".txt", ".json", ".md", *_TABLE_SUFFIXES}
# DiffSynth has one for each kind of training, such as metadata_control.csv beside metadata.csv.
_MANIFEST = re.compile(r"metadata([-_].*)?\.(csv|tsv|jsonl)", re.IGNORECASE)
# These are manifests only if they hold a list.
_JSON_MANIFESTS = ("metadata.json", CAPTION_MAP)
_LOSS_MASK = "loss_mask"
# The column that a subfolder of each name stands for. A plural means the same.
_PAIRED_FOLDERS = {"mask": _LOSS_MASK} | dict.fromkeys(CONTROL_NAMES, "control")
_PAIRED_FOLDERS |= {name: name for name in ("depth", "raft", "segmentation", "skeleton", "densepose")}


class ClipFolder:
    """A folder's content, at any depth. `partners` are the columns of paired videos that the task takes."""

    def __init__(self, root: Path, partners: Sequence[str], texts: TextReader) -> None:
        self._root = root
        self._partners = partners
        self._texts = texts
        # The files directly in each folder. Parents come before their children.
        self._files = _by_folder(root, _list_folder(root))
        # The column and the files of each folder of masks or paired videos. They are taken out of `_files`.
        self._paired: dict[Path, tuple[str, list[Path]]] = {}
        # The other files in each manifest's folder and below. They are taken out too.
        self.manifests: dict[Path, list[Path]] = {}
        for folder in list(self._files):
            self._take_if_paired(folder)
        for folder in list(self._files):
            self._take_if_listed(folder)

    def loose_rows(self, *, captions: bool) -> list[Row]:
        """The clips that are in no manifest's folder. With `captions`, each stands once for each of its captions."""
        files = [file for in_folder in self._files.values() for file in in_folder]
        _warn_of_unread_tables(file for file in files if file.name.lower() != CAPTION_MAP)
        maps = {file: read_caption_map(file, self._texts) for file in files if file.name.lower() == CAPTION_MAP}
        mapped: dict[Path, list[str]] = {}
        for entries in maps.values():
            mapped |= entries
        clips = self._clips(mapped)
        for path, entries in maps.items():
            _check_keys(path, entries, clips)
        rows = []
        for clip in clips:
            prompts = mapped.get(clip) or mapped.get(clip.with_suffix("")) or [caption_beside(clip, self._texts)]
            for prompt in prompts if captions else prompts[:1]:
                rows.append(Row(str(clip.relative_to(self._root)), prompt, {"video": str(clip)}))
        return rows

    def warn_of_unlisted(self, manifest: Path, cells: Iterable[object]) -> None:
        """Name what the manifest's folder holds, and none of its cells names."""
        named = {PurePath(normalize_name(cell.strip())).name for cell in cells if isinstance(cell, str)}
        unlisted = []
        for file in filter(is_media, self.manifests[manifest]):
            if named.isdisjoint([normalize_name(file.name), normalize_name(file.parent.name)]):
                unlisted.append(file)
        if unlisted:
            message = "%s does not list %d of its folder's files, such as %s. They are not used."
            logger.warning(message, manifest, len(unlisted), unlisted[0].relative_to(manifest.parent))
        _warn_of_unread_tables(self.manifests[manifest])

    def with_pairs(self, rows: list[Row]) -> list[Row]:
        """Give the rows the masks and paired videos that are named like them, unless a manifest has named its own."""
        # The folder nearest to a clip goes first.
        for folder, (column, files) in reversed(self._paired.items()):
            if column != _LOSS_MASK and column not in self._partners:
                logger.warning("%s is taken to hold %s videos, which this task does not use.", folder, column)
                continue
            names = {}
            for row in rows:
                clip = Path(row.files["video"])
                if clip.is_relative_to(folder.parent) and not _pair_of(row, column):
                    names[row.files["video"]] = str(clip.relative_to(folder.parent))
            taken = {_pair_of(row, column) for row in rows}
            free = [file for file in files if str(file) not in taken and str(file.parent) not in taken]
            pairs = pair_by_name(folder, free, names)
            rows = [_with_pair(row, column, pairs.get(row.files["video"])) for row in rows]
        return rows

    def _take_if_paired(self, folder: Path) -> None:
        name = column_name(folder.name)
        column = name if name in self._partners else _PAIRED_FOLDERS.get(name.removesuffix("s"))
        if not column or folder == self._root or folder not in self._files:
            return
        if _has_captions(self._files[folder]):
            self._refuse_if_named_like_clips(folder)
            logger.warning("%s has captions, so its files are clips to train on. If not, remove the captions.", folder)
            return
        self._paired[folder] = column, list(filter(is_media, self._take(folder)))

    def _refuse_if_named_like_clips(self, folder: Path) -> None:
        """Masks to which the captions were copied look just like clips of masks that are numbered like others."""
        own = {file.stem: file for file in self._files[folder] if is_media(file)}
        for other, files in self._files.items():
            if other.is_relative_to(folder) or not other.is_relative_to(folder.parent):
                continue
            for file in filter(is_media, files):
                if file.stem in own:
                    raise UserError(
                        f"{own[file.stem]} is named like {file}, but its folder has captions. If it holds masks or "
                        "paired videos, remove the captions; if it holds clips to train on, rename the folder."
                    )

    def _take_if_listed(self, folder: Path) -> None:
        found = list(filter(_is_manifest, self._files.get(folder, [])))
        found = [file for file in found if file.stem.lower() == "metadata"] or found
        if len(found) > 1:
            raise UserError(f"{folder} has both {found[0].name} and {found[1].name}. Give the one to read as the data.")
        if found:
            self.manifests[found[0]] = [file for file in self._take(folder) if file != found[0]]

    def _take(self, folder: Path) -> list[Path]:
        """Remove a folder and those below it from `_files`, and return their files."""
        files = []
        for each in [each for each in self._files if each.is_relative_to(folder)]:
            files += self._files.pop(each)
        return files

    def _clips(self, mapped: Collection[Path]) -> list[Path]:
        clips = []
        for folder, files in self._files.items():
            if folder != self._root and _is_one_clip(folder, files, mapped):
                clips.append(folder)
            else:
                clips += filter(is_media, files)
        return sorted(clips)


def read_folder_v1(root: Path, texts: TextReader) -> list[Row]:
    """Every video and image as a clip, with its .txt file, which is how runs from before version 3 read a folder."""
    files = _list_folder(root)
    for file in files:
        name = column_name(file.parent.name).removesuffix("s")
        if _lists_captions(file) or (name in _PAIRED_FOLDERS and file.parent != root):
            logger.warning(
                "This run began by training on every video and image in %s, with .txt captions only, and goes on so. "
                "A new run, which can start from this one with --init_from, would make proper use of %s.",
                root,
                file.relative_to(root),
            )
            break
    clips = filter(is_media, files)
    return [Row(str(clip.relative_to(root)), caption_beside(clip, texts), {"video": str(clip)}) for clip in clips]


def _list_folder(folder: Path) -> list[Path]:
    files = list_files(folder, once_per_folder=True, skip_unreadable=True, skip_prefixes=("__MACOSX",))
    suffixes = {file.suffix.lower() for file in files}
    unknown = sorted(suffixes - MEDIA_SUFFIXES - _NOTE_SUFFIXES)
    if unknown:
        logger.warning(
            "%s: files that end in %s are not read. A manifest can name any video.", folder, ", ".join(unknown)
        )
    return files


def _by_folder(root: Path, files: Iterable[Path]) -> dict[Path, list[Path]]:
    by_folder: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    # A folder of masks may hold nothing but further folders.
    for folder in list(by_folder):
        for parent in folder.relative_to(root).parents:
            by_folder.setdefault(root / parent, [])
    return dict(sorted(by_folder.items()))


def _is_manifest(file: Path) -> bool:
    if file.name.lower() in _JSON_MANIFESTS:
        return opening_of(file).startswith("[")
    return bool(_MANIFEST.fullmatch(file.name))


def _lists_captions(file: Path) -> bool:
    return file.name.lower() == CAPTION_MAP or _is_manifest(file)


def _has_captions(files: Sequence[Path]) -> bool:
    """Of the files in one folder. A text file that is named like none of the others is only a note."""
    texts = {file.stem for file in files if file.suffix.lower() == ".txt"}
    has_text = any(file.stem in texts or file.name in texts for file in filter(is_media, files))
    return has_text or any(map(_lists_captions, files))


def _is_one_clip(folder: Path, files: Sequence[Path], mapped: Collection[Path]) -> bool:
    """Whether the folder holds a clip's frames: images that have no captions, while the folder has one."""
    media = list(filter(is_media, files))
    if not media or any(file.suffix.lower() not in IMAGE_SUFFIXES or file in mapped for file in media):
        return False
    if _has_captions(files):
        return False
    return folder in mapped or any(Path(f"{folder}{suffix}").is_file() for suffix in (".txt", ".TXT"))


def _check_keys(path: Path, keys: Collection[Path], clips: Sequence[Path]) -> None:
    """A key is a clip's name, with or without its suffix."""
    known = {*clips, *(clip.with_suffix("") for clip in clips)}
    unknown = [key for key in keys if key not in known]
    if unknown and len(unknown) == len(keys):
        raise UserError(f"{path} names none of the clips beside it: there is no {unknown[0]}. Mend it, or rename it.")
    if unknown:
        logger.warning("%s: %d of %d entries name no clip, such as %s.", path, len(unknown), len(keys), unknown[0])


def _warn_of_unread_tables(files: Iterable[Path]) -> None:
    tables = [file for file in files if file.suffix.lower() in _TABLE_SUFFIXES or file.name.lower() == CAPTION_MAP]
    if tables:
        logger.warning("%s is not read. If it lists the clips, give it as the data in place of the folder.", tables[0])


def _pair_of(row: Row, column: str) -> str | None:
    return row.mask if column == _LOSS_MASK else row.files.get(column)


def _with_pair(row: Row, column: str, file: str | None) -> Row:
    if file is None:
        return row
    if column == _LOSS_MASK:
        return replace(row, mask=file)
    return replace(row, files={**row.files, column: file})
