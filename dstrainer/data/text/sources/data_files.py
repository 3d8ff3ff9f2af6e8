"""Tell the data among a folder's files from what only describes it, and from second copies."""

import re
from collections import Counter
from pathlib import Path

from dstrainer.data.text.file_types import BINARY_TYPES, TYPE_NAMES, bare_name, has_data_suffix
from dstrainer.data.text.sources.request import Request, listed_files
from dstrainer.data.text.sources.saved import is_saved_dataset, saved_files
from dstrainer.data.text.sources.splits import SHARD

# With more to their names, these count only in capitals: license_plates.txt is a document.
_NOT_DATA = re.compile(
    r"(README|LICEN[CS]E|COPYING|NOTICE|CITATION|CHANGELOG|AUTHORS|(MD5|SHA\d*)SUMS?)([-_. ].*)?\.(?i:txt)"
    r"|(?i:(readme|licen[cs]e|copying|requirements|checksums|(md5|sha\d*)sums?)\.txt)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|datapackage|croissant)\.json"
)


def is_data_file(path: Path) -> bool:
    """Raises OSError for any entry that cannot be examined, since it may be a link to a folder of data."""
    # A broken link counts as data, so that it is reported when opened and the data set is not silently smaller.
    is_file_or_broken_link = path.is_file() or not path.exists()
    return is_file_or_broken_link and has_data_suffix(path)


def only_data(request: Request, root: Path, found: list[Path]) -> list[Path]:
    """The files that hold data, with those of a saved Dataset in its own order."""
    saved = {file.parent for file in found if file.name == "state.json" and is_saved_dataset(file.parent)}
    files = []
    unlisted = set(saved)
    for file in found:
        if file.parent in unlisted:
            files += saved_files(file.parent)
            unlisted.remove(file.parent)
        elif file.parent not in saved and is_data_file(file) and not _NOT_DATA.fullmatch(file.name):
            files.append(file)
    # Every published data set has these, so they are not worth a warning.
    usual = {"README.md", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
    request.keep(files, [file for file in found if file.name not in usual], root, "that are not data")
    if not files:
        raise request.error(f"holds no data file ({TYPE_NAMES}). A data set's loading script is never run.")
    return files


def only_tables(request: Request, root: Path, files: list[Path]) -> list[Path]:
    """The Parquet files if there are any, else the Arrow files, else all: text beside them is notes or a copy."""
    for suffix in BINARY_TYPES:
        if tables := [file for file in files if file.suffix.lower() == suffix]:
            return request.keep(tables, files, root, f"that lie beside {suffix} files (name them to add them)")
    return files


def without_copies(request: Request, root: Path, files: list[Path]) -> list[Path]:
    """Each file once, however many links lead to it. Refuses what looks like one file in two formats."""
    by_target: dict[Path, Path] = {}
    for file in files:
        by_target.setdefault(file.resolve(), file)
    files = request.keep(list(by_target.values()), files, root, "that are links to files already taken")

    by_place: dict[Path, Path] = {}
    by_name: dict[str, Path] = {}
    twins = []
    for file in files:
        other = by_place.setdefault(file.parent / bare_name(file), file)
        if other != file:
            raise request.error(
                f"has {listed_files([other, file], root)}, which look like the same data in two formats. Give one "
                f"format, as in '{file.parent}/*{other.suffix}', or name both if they differ."
            )
        other = by_name.setdefault(bare_name(file), file)
        if other.name != file.name:
            twins += [other, file]
    if twins:
        request.warn(
            f"took {listed_files(twins, root)} from {request.name}. If they are the same data, name one folder."
        )
    return files


def warn_of_missing_shards(request: Request, root: Path, files: list[Path]) -> None:
    counts: Counter[tuple[Path, int]] = Counter()
    for file in files:
        if shard := SHARD.fullmatch(bare_name(file)):
            counts[file.parent / shard["split"], int(shard["count"])] += 1
    for (prefix, expected), count in counts.items():
        if count != expected:
            request.warn(f"took {count} of the {expected} files {prefix.relative_to(root)}-* of {request.name}.")
