"""Generate a video from the export of a video task."""

import json
import logging
from itertools import chain, count
from pathlib import Path

from jsonargparse import ArgumentParser

from dstrainer.api.task import Task
from dstrainer.cli.parsing import parse_options
from dstrainer.errors import UserError
from dstrainer.tasks import require_video_extra
from dstrainer.utils.logging import console_logging

logger = logging.getLogger(__name__)

_INPUTS = {
    "video": "The video to continue, convert, upsample, dub or take the motion from.",
    "image": "The first frame.",
    "last_image": "The last frame.",
    "control": "The control video, or UnifiedVideoFlow's auxiliary stream.",
    "modality": "What the auxiliary stream shows; depth by default.",
    "audio": "The sound to speak.",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("export", type=str, help="A run's final/ or final-ema/, or what `dstrainer export` wrote.")
    parser.add_argument(
        "out", type=str, help="The .mp4 to write, or for one frame a .png. Further videos go beside it."
    )
    # Without a type, so that text is never read as YAML.
    parser.add_argument("--prompt", default="", help="The caption.")
    for name, text in _INPUTS.items():
        parser.add_argument(f"--{name}", help=text)
    parser.add_argument("--seed", type=int, default=0, help="Seeds the noise.")
    parser.add_argument("--task", type=Task, help="The export's. Change an option as in --task.samples.steps 50.")


def run_words(parser: ArgumentParser, words: list[str]) -> int:
    require_video_extra("dstrainer sample")
    # The task's options can be parsed only once the export has said which task it is.
    task_words, other_words = _split_task_options(words)
    paths = parse_options(parser, other_words)
    export = Path(paths.export).expanduser()
    out = Path(paths.out).expanduser()
    if out.exists():
        raise UserError(f"{out} exists. Give the name of a new .mp4.")
    is_image = out.suffix.lower() == ".png"
    if out.suffix.lower() != ".mp4" and not is_image:
        raise UserError(f"{out} does not end in .mp4. Give the name of a new .mp4.")

    from dstrainer.data.video.encode import as_mp4, as_png
    from dstrainer.tasks.video.options import Request
    from dstrainer.tasks.video.sample_from_export import described_task, generate_from
    from dstrainer.utils.atomic_files import write_atomically

    exported_task = f"--task={json.dumps(described_task(export))}"
    options = parser.instantiate(parse_options(parser, [exported_task, *task_words, *other_words]))
    if is_image and options.task.num_frames != 1:
        raise UserError(f"{out} holds one frame, and --task.num_frames is {options.task.num_frames}. Give an .mp4.")
    request = Request(**{name: options[name] for name in ("prompt", "seed", *_INPUTS)})
    with console_logging(speak=True):
        for number, (name, video) in enumerate(generate_from(options.task, export, request).items()):
            path = _free_name(out.with_stem(f"{out.stem}-{name}") if number else out)
            try:
                write_atomically(path, as_png(video) if is_image else as_mp4(video, options.task.playing_fps))
            except OSError as error:
                raise UserError(f"{path} cannot be written: {error.strerror}.") from None
            logger.info("Wrote %s.", path)
    return 0


def _split_task_options(words: list[str]) -> tuple[list[str], list[str]]:
    """The --task.NAME options, each as one word with its value, and all other words."""
    task_words = []
    other_words = []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("--task."):
            other_words.append(word)
        elif "=" in word:
            task_words.append(word)
        else:
            task_words.append(f"{word}={next(remaining, '')}")
    return task_words, other_words


def _free_name(wanted: Path) -> Path:
    """`wanted`, with a number added if it exists."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    return next(path for path in chain([wanted], numbered) if not path.exists())
