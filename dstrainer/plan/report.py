"""A plan as JSON and as text."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from dstrainer.plan.estimate import Estimate, disk_bytes
from dstrainer.plan.planner import USABLE_SHARE, Plan
from dstrainer.utils.sizes import in_gib
from dstrainer.utils.text import aligned
from dstrainer.zero.memory_model import DEVICE, HOST

_PARTS = "weights masters gradients moments ema buckets activations temporaries other pinning process".split()  # noqa: SIM905
_LABELS = {
    "ema": "EMA",
    "other": "other models",
    "pinning": "rounding of pinned memory",
    "process": "Python and libraries",
}
_PHASES = {"start-up": "at start-up", "passes": "in the passes", "update": "in the update"}


def describe(plan: Plan, train_words: Sequence[str]) -> dict[str, Any]:
    settings, need, inventory = plan.settings, plan.need, plan.inventory
    networks = dict.fromkeys(weight.network for weight in inventory.weights.values())
    return {
        **_verdict(plan, need),
        "peak_phases": {place: phase for place, phase in need.peak_phases.items() if need.peaks[place]},
        "parts": {place: {part: need.parts[place, part] for part in _PARTS} for place in (DEVICE, HOST)},
        "activations_counted": not plan.untraced,
        "activations_problem": plan.untraced,
        "checkpoint_bytes": need.state_bytes + need.frozen_bytes,
        "disk_bytes": disk_bytes(need, settings.config, settings.config.max_steps),
        "networks": {
            name: {
                "trained": sum(inventory.numels(trained=True, network=name)),
                "frozen": sum(inventory.numels(trained=False, network=name)),
            }
            for name in networks
        },
        "accelerator": "cpu" if plan.layout.on_cpu else "cuda",
        "ranks": plan.layout.ranks,
        "ranks_per_node": plan.layout.ranks_per_node,
        "deepspeed": settings.config.deepspeed,
        "precision": settings.config.precision,
        "micro_batch_size": settings.micro_batch_size,
        "accumulation": settings.accumulation,
        "presets": {name: _verdict(plan, each) for name, each in plan.presets.items()},
        "fastest": plan.fastest_fitting,
        "command": _command(plan, train_words),
    }


def _verdict(plan: Plan, need: Estimate) -> dict[str, Any]:
    return {
        "host_bytes": need.peaks[HOST],
        "device_bytes": need.peaks[DEVICE],
        "node_host_bytes": need.node_host_bytes,
        "fits": plan.hardware.fits(need) if plan.presets else None,
    }


def without_options(words: Sequence[str], with_value: Collection[str], flags: Collection[str] = ()) -> list[str]:
    kept, remaining = [], iter(words)
    for word in remaining:
        if word in with_value:
            next(remaining, None)
        elif word.partition("=")[0] not in (*with_value, *flags):
            kept.append(word)
    return kept


def _command(plan: Plan, train_words: Sequence[str]) -> str | None:
    if not (preset := plan.fastest_fitting):
        return None
    config, ranks, per_node = plan.settings.config, plan.layout.ranks, plan.layout.ranks_per_node
    options: dict[str, object] = {"deepspeed": preset}
    if Path(config.deepspeed).expanduser().is_file():
        # The file may have stated these, and the plan rests on them.
        options |= {name: getattr(config, name) for name in ("precision", "global_batch_size", "micro_batch_size")}
    words = without_options(train_words, ["--deepspeed_config", *(f"--{name}" for name in options)])
    hosts = ["--hostfile", "HOSTFILE", "--num_nodes", str(ranks // per_node)] if ranks > per_node else []
    launcher = ["deepspeed", *hosts, "--num_gpus", str(per_node), "--module"] if ranks > 1 else []
    added = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return shlex.join([*launcher, "dstrainer", "train", *words, *added])


def as_text(plan: dict[str, Any]) -> str:
    rows = {
        f"network {name}": f"{counts['trained']:,} trained and {counts['frozen']:,} frozen parameters"
        for name, counts in plan["networks"].items()
    }
    rows["layout"] = (
        f"{plan['deepspeed']} in {plan['precision']} on {plan['ranks']} {plan['accelerator']} rank(s), "
        f"{plan['ranks_per_node']} a node"
    )
    rows["batch"] = f"{plan['micro_batch_size']} a micro-batch, {plan['accumulation']} accumulated"
    rows["checkpoint"] = in_gib(plan["checkpoint_bytes"])
    rows["run's folder"] = f"up to {in_gib(plan['disk_bytes'])}"
    sections = [aligned(rows), _memory_table(plan)]
    if plan["activations_problem"]:
        sections.append(f"Activations are not counted, so the run needs more than this: {plan['activations_problem']}")
    if plan["presets"]:
        sections += [_preset_table(plan), _advice(plan)]
    return "\n\n".join(sections)


def _memory_table(plan: dict[str, Any]) -> str:
    places, parts = [HOST] if plan["accelerator"] == "cpu" else [DEVICE, HOST], plan["parts"]
    on_node = {HOST: plan["node_host_bytes"], DEVICE: plan["device_bytes"] * plan["ranks_per_node"]}
    return _table(
        [
            ["each part at its largest", *places],
            *(
                [_LABELS.get(part, part), *(in_gib(parts[place][part]) for place in places)]
                for part in _PARTS
                if part not in ("other", "pinning") or any(parts[place][part] for place in places)
            ),
            ["peak of one rank", *(in_gib(plan[f"{place}_bytes"]) for place in places)],
            ["  reached", *(_PHASES[plan["peak_phases"][place]] for place in places)],
            ["peak of one node", *(in_gib(on_node[place]) for place in places)],
        ]
    )


def _preset_table(plan: dict[str, Any]) -> str:
    rows = [["preset, fastest first", "one device", "one node's host", "fits"]]
    for name, need in plan["presets"].items():
        fits = "yes" if need["fits"] else "no"
        rows.append([name, in_gib(need["device_bytes"]), in_gib(need["node_host_bytes"]), fits])
    return _table([[row[0], *row[2:]] for row in rows] if plan["accelerator"] == "cpu" else rows)


def _advice(plan: dict[str, Any]) -> str:
    spare = f"with {1 - USABLE_SHARE:.0%} of the memory to spare"
    if not plan["command"]:
        return (
            f"No preset fits {spare}. Shrink the largest parts above: use more ranks or nodes, a smaller "
            "--micro_batch_size, shorter samples, --ema.placement sharded, or LoRA."
        )
    advice = f"The fastest that fits {spare} is {plan['fastest']}:\n\n  {plan['command']}"
    if Path(plan["deepspeed"]).expanduser().is_file():
        advice += (
            f"\n\n{plan['deepspeed']} itself {'fits' if plan['fits'] else 'does not fit'}. The preset takes its place, "
            "so give any optimizer, clipping and schedule settings of that file as options."
        )
    return advice


def _table(rows: list[list[str]]) -> str:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("   ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in rows)
