"""Print a language model's samples as it will see them. It takes train's options."""

import sys

from jsonargparse import ArgumentParser

from dstrainer.cli import train
from dstrainer.errors import UserError, require
from dstrainer.tasks import CausalLM
from dstrainer.utils.logging import console_logging


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--samples", type=int, default=3, help="How many to print, from evenly spaced places.")
    parser.add_argument("--tokens", action="store_true", help="Print each token on a line of its own, with its id.")
    train.add_arguments(parser)


def run_words(parser: ArgumentParser, words: list[str]) -> int:
    options, _, _ = train.parse_job(parser, words)
    task = options.task
    if not isinstance(task, CausalLM):
        raise UserError("preview shows text, so it needs --task CausalLM.")
    require(options.samples is not None and options.samples >= 0, "samples", options.samples, "0 or more")

    from dstrainer.data.text.preview import SamplePrinter, counts

    with console_logging(speak=True, spare_stdout=True):
        training = task.train_data()
        validation = task.val_data()
    printer = SamplePrinter(task.training_tokenizer(), by_token=options.tokens, in_colour=sys.stdout.isatty())
    for line in printer.lines(training, options.samples):
        print(line)
    print(f"Training data\n{counts(training)}")
    if validation is not None:
        print(f"\nValidation data\n{counts(validation)}")
    return 0
