"""Make synthetic clips and tiny models for the tiny recipes."""

import os
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from dstrainer.errors import UserError
from dstrainer.tasks import require_video_extra


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=str, help="A new or empty folder. The tiny recipes look in `demo`.")


def run(arguments: Namespace) -> int:
    require_video_extra("dstrainer demo-data")
    folder = Path(arguments.folder).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Give a new folder, or remove this one.")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from dstrainer.demo.write_folder import write_demo

    try:
        write_demo(folder)
    except OSError as error:
        raise UserError(f"{folder} cannot be written to: {error.strerror}.") from None
    return 0
