"""Download a data set's files from the Hugging Face hub into its cache. No script of the data set is ever run."""

import re
from pathlib import Path

from dstrainer.data.text.file_types import FILE_TYPES, has_data_suffix
from dstrainer.data.text.sources.card import CARD_NAME, read_subset, split_patterns, subset_folder
from dstrainer.data.text.sources.request import Request

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_hub_name(name: str) -> bool:
    """Whether a path that does not exist is org/name or org/name@revision, and not a mistyped file."""
    owner = name.partition("/")[0]
    return bool(_HUB_NAME.fullmatch(name)) and not has_data_suffix(Path(name)) and not Path(owner).exists()


def download(request: Request) -> Path:
    """The data set's folder, with at least the files of the wanted split."""
    revision = request.name.partition("@")[2] or None
    folder = _snapshot(request, revision, [CARD_NAME])
    subset = read_subset(request, folder)
    if subset is None:
        patterns = _data_patterns(request.subset or ".")
    else:
        patterns = split_patterns(request, subset) or _data_patterns(subset_folder(request, subset))
    # In the hub's patterns a * crosses folders. The folder's name is the commit, which both downloads must share.
    return _snapshot(request, folder.name, [pattern.replace("**/", "*") for pattern in patterns])


def _data_patterns(folder: str) -> list[str]:
    prefix = "" if folder == "." else f"{folder}/"
    return [f"{prefix}*{suffix}*" for suffix in FILE_TYPES]


def _snapshot(request: Request, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository = request.name.partition("@")[0]
    # .gitattributes is in every repository, so that the folder exists even where nothing else matches.
    patterns = [".gitattributes", *patterns]
    try:
        return Path(snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=patterns))
    except Exception as error:  # The library lets the errors of its HTTP clients through.
        reason = str(error).partition("\n")[0][:200]
        raise request.error(
            f"does not exist here, and cannot be fetched from the Hugging Face hub ({type(error).__name__}: {reason}). "
            "Check the name and the connection; a private or gated data set needs `hf auth login`."
        ) from None
