"""The `dstrainer` command."""

import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from jsonargparse import ArgumentError, ArgumentParser

from dstrainer.cli.exit_status import INTERRUPTED, report_alone
from dstrainer.cli.parsing import parse_options
from dstrainer.errors import TrainingError, UserError
from dstrainer.utils.hub_kernels import make_hub_kernels_opt_in
from dstrainer.utils.logging import console_logging
from dstrainer.utils.signals import StopSignals
from dstrainer.version import __version__

# A command's module has `add_arguments`, and either `run`, which takes the parsed options, or `run_words`, which parses
# them itself. Its docstring is its help. It imports torch only when it runs, so that --help is quick.
_COMMANDS = {
    name: importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    for name in ("train", "plan", "preview", "export", "inspect", "doctor", "cache", "sample", "demo-data")
}


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise instead of exiting. jsonargparse also calls this, and catches, while it tries a union's members."""
        raise ArgumentError(None, message) from ex


def program() -> int:
    """The console script: `main`, for a process that ends with it."""
    StopSignals.ignore_afterwards = True
    return main()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    # The deepspeed launcher puts --local_rank before the program's own arguments; the environment says the same.
    words = [word for word in arguments if not re.fullmatch(r"--local[-_]rank=\d+", word)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    make_hub_kernels_opt_in()
    try:
        return _dispatch(words)
    except (UserError, TrainingError) as error:
        return report_alone(error)
    except BrokenPipeError:
        # As in `dstrainer inspect | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return INTERRUPTED


def command_parser(name: str) -> ArgumentParser:
    parser = _Parser(prog=f"dstrainer {name}", description=_COMMANDS[name].__doc__, exit_on_error=False)
    _COMMANDS[name].add_arguments(parser)
    return parser


def _dispatch(words: list[str]) -> int:
    if not words:
        raise UserError(f"A command is needed.\n{_overview()}")
    name = words[0]
    if name in ("-h", "--help", "--version"):
        print(f"dstrainer {__version__}" if name == "--version" else _overview())
        return 0
    if name not in _COMMANDS:
        raise UserError(f"{name!r} is not a command.\n{_overview()}")
    parser = command_parser(name)
    if hasattr(_COMMANDS[name], "run_words"):
        # Commands that take train's options parse them themselves.
        return int(_COMMANDS[name].run_words(parser, words[1:]))
    arguments = parse_options(parser, words[1:])
    with console_logging(speak=True, spare_stdout=name in ("inspect", "doctor")):
        return int(_COMMANDS[name].run(arguments))


def _overview() -> str:
    commands = "\n".join(f"  {name:<9} {module.__doc__}" for name, module in _COMMANDS.items())
    purpose = "Memory-optimized training on DeepSpeed ZeRO."
    return f"usage: dstrainer COMMAND [--help] ...\n\n{purpose}\n\ncommands:\n{commands}"
