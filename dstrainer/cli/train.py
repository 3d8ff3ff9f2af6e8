"""Train a task, or resume its run."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from jsonargparse import ArgumentParser, Namespace

from dstrainer.api.callback import Callback
from dstrainer.api.task import Task
from dstrainer.cli.exit_status import PREEMPTED, report_to_all
from dstrainer.cli.parsing import parse_options
from dstrainer.config import TrainConfig
from dstrainer.distributed.heartbeat import Heartbeat
from dstrainer.distributed.launcher import Placement, launchers
from dstrainer.tasks import VIDEO_TASKS, CausalLM
from dstrainer.utils.signals import StopSignals

if TYPE_CHECKING:
    from dstrainer.training.trainer import Trainer

_COMPONENTS = ("task", "callbacks")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", action="config", help="A YAML file of options; later options overrule it.")
    default_task = {"class_path": f"dstrainer.tasks.{CausalLM.__name__}"}
    parser.add_argument(
        "--task",
        type=Task,
        default=default_task,
        help=f"CausalLM, {', '.join(VIDEO_TASKS)}, or the class path of a Task. Its options follow as --task.NAME: "
        "see --task.help CausalLM.",
    )
    parser.add_argument("--callbacks", type=list[Callback], default=[], help="Add one with --callbacks+=CLASS_PATH.")
    parser.add_class_arguments(TrainConfig)


def parse_job(parser: ArgumentParser, words: list[str]) -> tuple[Namespace, TrainConfig, dict[str, Any]]:
    """The options with the task and callbacks built, the run's config, and what config.yaml records of the two."""
    # `python -m dstrainer` finds a task in the current folder, so the console script should too.
    sys.path.append(str(Path.cwd()))
    options = parse_options(parser, words, aliases={"--deepspeed_config": "--deepspeed"})
    dumped = yaml.safe_load(parser.dump(options, skip_unset=False))
    recorded = {key: dumped[key] for key in _COMPONENTS}
    built = parser.instantiate(options)
    config = _train_config(built)
    config.check()
    return built, config, recorded


def make_trainer(parser: ArgumentParser, words: list[str]) -> "Trainer":
    built, config, recorded = parse_job(parser, words)

    from dstrainer.training.trainer import Trainer

    return Trainer(built.task, config, built.callbacks, recorded=recorded)


def run_words(parser: ArgumentParser, words: list[str]) -> int:
    # Before the slow imports, during which one of them may go.
    launchers()
    _quieten_libraries()
    trainer = make_trainer(parser, words)

    import torch.distributed as dist

    from dstrainer.zero.accelerator import join_job

    join_job(trainer.config.peer_timeout)
    watch = Heartbeat(trainer.config.peer_timeout)
    # Wider than fit()'s own: a signal that another rank got first must not turn a saved run into a failure.
    with StopSignals():
        try:
            outcome = trainer.fit()
        except (Exception, KeyboardInterrupt) as error:
            report_to_all(error, watch)
        watch.close()
        dist.destroy_process_group()
    return PREEMPTED if outcome == "preempted" and not _would_be_restarted(trainer) else 0


def _would_be_restarted(trainer: "Trainer") -> bool:
    """Whether torchrun would undo a stop that the user has asked for.

    It restarts after any status but 0. That is right after a signal, as when a node is taken away.
    """
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0" and not trainer._stop.is_from_outside


def _train_config(built: Namespace) -> TrainConfig:
    return TrainConfig(**{each.name: built[each.name] for each in fields(TrainConfig)})


def _quieten_libraries() -> None:
    """Their progress bars belong on rank 0's terminal, and their warnings on rank 0."""
    is_main = Placement.from_environment().rank == 0
    if not (is_main and sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not is_main:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
