"""What a plan tells the user to change: the command for its choice, or remedies if nothing fits."""

import json
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from dstrainer.plan.estimate import Layout
from dstrainer.plan.planner import Plan
from dstrainer.plan.search import Candidate
from dstrainer.plan.state_sizes import network_backend
from dstrainer.zero.config.settings import Settings

_SEARCHED = ("deepspeed", "micro_batch_size", "offload_activations", "offload_dir", "host_state_budget")


def changed_options(own: Settings, chosen: Candidate) -> dict[str, Any]:
    """The options in which the chosen run differs from the user's."""
    changes = {}
    for name in _SEARCHED:
        value = getattr(chosen.settings.config, name)
        if value != getattr(own.config, name):
            changes[name] = value
    for name, value in chosen.task_options.items():
        changes[f"task.{name}"] = value
    return changes


def as_word(value: object) -> str:
    """An option's value as the command line takes it."""
    return value if isinstance(value, str) else json.dumps(value)


def train_command(plan: Plan, train_words: Sequence[str]) -> str | None:
    """The command that trains as the plan has chosen, if anything fits."""
    if plan.choice is None:
        return None
    words = _chosen_words(plan, plan.choice, train_words)
    return shlex.join([*_launcher_words(plan.layout), "dstrainer", "train", *words])


def cache_command(plan: Plan, train_words: Sequence[str]) -> str | None:
    """The command to run before that, if the choice rests on a cache that is yet to be filled."""
    if plan.choice is None or "cache" not in plan.choice.task_options:
        return None
    return shlex.join(["dstrainer", "cache", *_chosen_words(plan, plan.choice, train_words)])


def _chosen_words(plan: Plan, choice: Candidate, train_words: Sequence[str]) -> list[str]:
    options = changed_options(plan.settings, choice)
    # The plan rests on these, and they may have followed from what is changed.
    implied = []
    if "micro_batch_size" in options:
        implied.append("global_batch_size")
    if "deepspeed" in options and Path(plan.settings.config.deepspeed).expanduser().is_file():
        implied += ["precision", "global_batch_size", "micro_batch_size"]
    for name in implied:
        options[name] = getattr(choice.settings.config, name)

    replaced = [f"--{name}" for name in options]
    if "deepspeed" in options:
        replaced.append("--deepspeed_config")
    words = without_options(train_words, replaced)
    for name, value in options.items():
        words += [f"--{name}", as_word(value)]
    return words


def without_options(words: Sequence[str], with_value: Collection[str], flags: Collection[str] = ()) -> list[str]:
    """A command's arguments without those options and their values, and without those flags."""
    kept = []
    remaining = iter(words)
    for word in remaining:
        if word in with_value:
            next(remaining, None)
        elif word.partition("=")[0] not in (*with_value, *flags):
            kept.append(word)
    return kept


def remedies(plan: Plan) -> list[str]:
    """What would shrink the run, beside the settings that the search varies, and is not done already."""
    config = plan.settings.config
    inventory = plan.inventory
    encodings = {network_backend(plan.settings, parameter.network).encoding for parameter in inventory.trained}
    frozen = inventory.count(trained=False) + sum(parameter.numel for parameter in inventory.quantized)
    applies = {
        "--gradient_checkpointing true": not config.gradient_checkpointing,
        "--lean_offload true": not config.lean_offload,
        "--split_masters true": config.split_masters is False and config.precision == "bf16",
        "--precision bf16": config.precision == "fp32",
        "--optimizer.name adamw8bit": not encodings <= {"host8", "bnb8"},
        "--ema.placement sharded": config.has_ema and config.ema.placement == "rank0" and plan.layout.ranks > 1,
        "fewer --loader_workers": config.loader_workers > 0,
        "a smaller --micro_batch_size": bool(plan.trace_problem) and config.micro_batch_size > 1,
        "LoRA": inventory.count(trained=True) > frozen,
        "shorter samples": True,
        "more ranks or nodes": True,
    }
    found = [remedy for remedy, helps in applies.items() if helps]
    for saving in plan.savings:
        found.append(" ".join(f"--task.{name} {as_word(value)}" for name, value in saving.items()))
    return found


def _launcher_words(layout: Layout) -> list[str]:
    if layout.ranks == 1:
        return []
    words = ["deepspeed"]
    if layout.ranks > layout.ranks_per_node:
        words += ["--hostfile", "HOSTFILE", "--num_nodes", str(layout.ranks // layout.ranks_per_node)]
    return [*words, "--num_gpus", str(layout.ranks_per_node), "--module"]
