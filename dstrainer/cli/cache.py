"""Encode a video task's clips and prompts ahead of training. It takes train's options."""

from jsonargparse import ArgumentParser

from dstrainer.cli import train
from dstrainer.errors import UserError
from dstrainer.utils.logging import console_logging


def add_arguments(parser: ArgumentParser) -> None:
    train.add_arguments(parser)


def run_words(parser: ArgumentParser, words: list[str]) -> int:
    options, config, _ = train.parse_job(parser, words)
    if not getattr(options.task, "cache", None):
        raise UserError("Give a task on latents, such as --task VideoFlow, and a folder as --task.cache.")

    from dstrainer.tasks.video.precompute_latents import fill_cache

    with console_logging(speak=True):
        fill_cache(options.task, config.loader_workers)
    return 0
