"""Say what memory and disk a run needs, and which settings fit."""

import json
import sys
from contextlib import redirect_stdout
from typing import Literal

from jsonargparse import ArgumentParser, Namespace

from dstrainer.cli import train
from dstrainer.errors import UserError
from dstrainer.utils.logging import console_logging
from dstrainer.utils.sizes import parse_size

_MAX_RANKS = 1 << 20
_MAX_TBW = 1e9
# The type, default and help of each option that train does not have.
_OWN_OPTIONS = {
    "--ranks": (int, 1, "Ranks in the whole job, one for each GPU."),
    "--ranks_per_node": (int | None, None, "Ranks that share a host's memory; by default all of them."),
    "--accelerator": (
        Literal["auto", "cuda", "cpu"],
        "auto",
        "What to plan for. `auto` is GPUs if this machine has one or --device_memory is given.",
    ),
    "--device_memory": (str | None, None, "One GPU's memory, such as 24GiB or 80GB. Chooses settings that fit."),
    "--host_memory": (str | None, None, "One node's memory. Chooses settings that fit."),
    "--drive_tbw": (
        float,
        1200.0,
        "The terabytes written that the drive for state on disk is rated for. The default is a 2 TB consumer drive's.",
    ),
}


def add_arguments(parser: ArgumentParser) -> None:
    for name, (kind, default, text) in _OWN_OPTIONS.items():
        parser.add_argument(name, type=kind, default=default, help=text)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    train.add_arguments(parser)


def run_words(parser: ArgumentParser, words: list[str]) -> int:
    options, config, _ = train.parse_job(parser, words)
    ranks, per_node = _ranks(options)
    device_memory = parse_size("device_memory", options.device_memory)
    host_memory = parse_size("host_memory", options.host_memory)
    if options.accelerator == "cpu" and device_memory:
        raise UserError("With --accelerator cpu the host's memory is the only one: leave out --device_memory.")
    if not 0 < (options.drive_tbw or 0) <= _MAX_TBW:
        raise UserError(f"--drive_tbw is {options.drive_tbw}; give terabytes, above 0 and at most {_MAX_TBW:,.0f}.")
    # What a task or a library prints must not get into the JSON.
    with redirect_stdout(sys.stderr), console_logging(speak=True):
        from dstrainer.plan.advice import without_options
        from dstrainer.plan.hardware import Hardware
        from dstrainer.plan.planner import make_plan
        from dstrainer.plan.report import as_text, describe

        hardware = Hardware(ranks, per_node, options.accelerator, device_memory, host_memory, options.drive_tbw)
        plan = make_plan(options.task, config, hardware)
        description = describe(plan, without_options(words, _OWN_OPTIONS, flags=["--json"]))
    print(json.dumps(description, indent=2) if options.json else as_text(description))
    return 0


def _ranks(options: Namespace) -> tuple[int, int]:
    """The number of ranks in the job, and on one node."""
    ranks = options.ranks
    per_node = ranks if options.ranks_per_node is None else options.ranks_per_node
    if not 1 <= (ranks or 0) <= _MAX_RANKS:
        raise UserError(f"--ranks is {ranks}; it must be from 1 to {_MAX_RANKS:,}.")
    if per_node < 1 or ranks % per_node:
        raise UserError(f"--ranks_per_node is {per_node}; it must divide --ranks, which is {ranks}.")
    return ranks, per_node
