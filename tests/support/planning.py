"""`dstrainer plan`, in this process."""

import contextlib
import io
import json

from cases import words
from dstrainer.cli import command_parser, plan


def plan_text(options, *flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        plan.run_words(command_parser("plan"), [*words(options), *flags])
    return printed.getvalue()


def plan_of(options):
    return json.loads(plan_text(options, "--json"))
