"""The files that make exported weights a loadable model."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from dstrainer.api.task import Task
from dstrainer.checkpoint.formats.native.reader import ASSETS, FILE_NAMES
from dstrainer.checkpoint.transformers_originals import file_names_of


def collect_assets(task: Task, networks: Mapping[str, nn.Module]) -> dict[str, bytes]:
    """Each network's files, by their names within a checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        for name, network in networks.items():
            folder = Path(scratch, ASSETS, name)
            folder.mkdir(parents=True)
            task.save_config(name, network, folder)
            file_names = file_names_of(network)
            if file_names:
                (folder / FILE_NAMES).write_text("\n".join(file_names), encoding="utf-8")
        files = sorted(file for file in Path(scratch).rglob("*") if file.is_file())
        return {file.relative_to(scratch).as_posix(): file.read_bytes() for file in files}
