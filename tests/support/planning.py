"""`dstrainer plan`, in this process."""

import contextlib
import io
import json

from cases import words
from dstrainer.cli import command_parser, plan


def _printed(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        plan.run_words(command_parser("plan"), arguments)
    return printed.getvalue()


def plan_text(options, *flags):
    return _printed([*words(options), *flags])


def plan_of_words(arguments):
    return json.loads(_printed([*arguments, "--json"]))


def plan_of(options):
    return plan_of_words(words(options))
