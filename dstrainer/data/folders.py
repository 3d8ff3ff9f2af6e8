"""List the files under a data set's folder."""

import os
from collections import defaultdict
from pathlib import Path

from dstrainer.data.run_outputs import without_run_outputs


def list_files(
    root: Path, *, once_per_folder: bool = False, skip_unreadable: bool = False, skip_prefixes: tuple[str, ...] = ()
) -> list[Path]:
    """The files under `root` in sorted order, without hidden entries and the outputs of runs.

    Links to folders are followed, except where they form a loop.

    Args:
        root: The folder to search.
        once_per_folder: List a folder that several links lead to only under its first name.
        skip_unreadable: Pass over a folder that cannot be listed, instead of raising OSError.
        skip_prefixes: Pass over the folders whose names start with one of these.
    """
    files: list[Path] = []
    # From each folder's real path to the paths under which it has been listed.
    visits: dict[Path, list[Path]] = defaultdict(list)
    on_error = None if skip_unreadable else _raise
    for parent, folder_names, file_names in os.walk(root, onerror=on_error, followlinks=True):
        folder = Path(parent)
        earlier_visits = visits[folder.resolve()]
        is_loop = any(earlier in folder.parents for earlier in earlier_visits)
        if is_loop or (once_per_folder and earlier_visits):
            folder_names.clear()
            continue
        earlier_visits.append(folder)

        names = without_run_outputs(folder, [*folder_names, *file_names])
        kept = {name for name in names if not name.startswith(".")}
        # os.walk enters only the folders that are left in this list.
        folder_names[:] = sorted(name for name in folder_names if name in kept and not name.startswith(skip_prefixes))
        files += [folder / name for name in file_names if name in kept]
    return sorted(files)


def _raise(error: OSError) -> None:
    raise error
