"""A plan as JSON and as text."""

import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from dstrainer.plan.estimate import Estimate, Layout
from dstrainer.plan.parameter_shapes import Inventory
from dstrainer.plan.planner import USABLE_SHARE, Plan
from dstrainer.plan.state_sizes import disk_bytes, file_sizes
from dstrainer.utils.sizes import in_gib
from dstrainer.utils.text import aligned
from dstrainer.zero.memory_model import DEVICE, HOST

_PARTS = (
    "weights",
    "masters",
    "gradients",
    "moments",
    "ema",
    "buckets",
    "activations",
    "temporaries",
    "other",
    "pinning",
    "process",
)
_HIDDEN_WHEN_EMPTY = ("other", "pinning")
_LABELS = {
    "ema": "EMA",
    "other": "other models",
    "pinning": "rounding of pinned memory",
    "process": "Python and libraries",
}
_PHASES = {"start-up": "at start-up", "passes": "in the passes", "update": "in the update"}


def describe(plan: Plan, train_words: Sequence[str]) -> dict[str, Any]:
    """The plan as JSON values. `train_words` are the arguments that it shares with `dstrainer train`."""
    settings = plan.settings
    estimate = plan.estimate
    sizes = file_sizes(settings, plan.inventory)
    return {
        **_verdict(plan, estimate),
        "peak_phases": {place: phase for place, phase in estimate.peak_phases.items() if estimate.peaks[place]},
        "parts": {place: _parts_in(estimate, place) for place in (DEVICE, HOST)},
        "activations_counted": not plan.trace_problem,
        "activations_problem": plan.trace_problem,
        "checkpoint_bytes": sizes.checkpoint_bytes,
        "disk_bytes": disk_bytes(sizes, settings.config, settings.config.max_steps),
        "networks": _parameter_counts(plan.inventory),
        "accelerator": "cpu" if plan.layout.on_cpu else "cuda",
        "ranks": plan.layout.ranks,
        "ranks_per_node": plan.layout.ranks_per_node,
        "deepspeed": settings.config.deepspeed,
        "precision": settings.config.precision,
        "micro_batch_size": settings.micro_batch_size,
        "accumulation": settings.accumulation,
        "presets": {name: _verdict(plan, each) for name, each in plan.presets.items()},
        "fastest": plan.fastest_fitting,
        "command": _train_command(plan, train_words),
    }


def _verdict(plan: Plan, estimate: Estimate) -> dict[str, Any]:
    return {
        "host_bytes": estimate.peaks[HOST],
        "device_bytes": estimate.peaks[DEVICE],
        "node_host_bytes": estimate.node_host_bytes,
        "fits": plan.hardware.fits(estimate) if plan.presets else None,
    }


def _parts_in(estimate: Estimate, place: str) -> dict[str, int]:
    return {part: estimate.parts[place, part] for part in _PARTS}


def _parameter_counts(inventory: Inventory) -> dict[str, dict[str, int]]:
    counts = {}
    for name in dict.fromkeys(parameter.network for parameter in inventory.parameters.values()):
        counts[name] = {
            "trained": inventory.count(trained=True, network=name),
            "frozen": inventory.count(trained=False, network=name),
        }
        quantized = sum(parameter.numel for parameter in inventory.quantized if parameter.network == name)
        if quantized:
            counts[name]["frozen"] += quantized
            counts[name]["quantized"] = quantized
    return counts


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


def _train_command(plan: Plan, train_words: Sequence[str]) -> str | None:
    """The command that trains under the fastest preset that fits, if any does."""
    preset = plan.fastest_fitting
    if not preset:
        return None
    config = plan.settings.config
    options: dict[str, object] = {"--deepspeed": preset}
    if Path(config.deepspeed).expanduser().is_file():
        # The file may have stated these, and the plan rests on them.
        for name in ("precision", "global_batch_size", "micro_batch_size"):
            options[f"--{name}"] = getattr(config, name)
    words = without_options(train_words, ["--deepspeed_config", *options])
    for option, value in options.items():
        words += [option, str(value)]
    return shlex.join([*_launcher_words(plan.layout), "dstrainer", "train", *words])


def _launcher_words(layout: Layout) -> list[str]:
    if layout.ranks == 1:
        return []
    words = ["deepspeed"]
    if layout.ranks > layout.ranks_per_node:
        words += ["--hostfile", "HOSTFILE", "--num_nodes", str(layout.ranks // layout.ranks_per_node)]
    return [*words, "--num_gpus", str(layout.ranks_per_node), "--module"]


def _counts_as_text(counts: dict[str, int]) -> str:
    text = f"{counts['trained']:,} trained and {counts['frozen']:,} frozen parameters"
    if "quantized" in counts:
        text += f", {counts['quantized']:,} of them quantized"
    return text


def as_text(plan: dict[str, Any]) -> str:
    """Lay out the result of `describe` for a terminal."""
    rows = {f"network {name}": _counts_as_text(counts) for name, counts in plan["networks"].items()}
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
    places = [HOST] if plan["accelerator"] == "cpu" else [DEVICE, HOST]
    rows = [["each part at its largest", *places]]
    for part in _PARTS:
        sizes = [plan["parts"][place][part] for place in places]
        if any(sizes) or part not in _HIDDEN_WHEN_EMPTY:
            rows.append([_LABELS.get(part, part), *map(in_gib, sizes)])
    on_node = {HOST: plan["node_host_bytes"], DEVICE: plan["device_bytes"] * plan["ranks_per_node"]}
    rows.append(["peak of one rank", *(in_gib(plan[f"{place}_bytes"]) for place in places)])
    rows.append(["  reached", *(_PHASES[plan["peak_phases"][place]] for place in places)])
    rows.append(["peak of one node", *(in_gib(on_node[place]) for place in places)])
    return _table(rows)


def _preset_table(plan: dict[str, Any]) -> str:
    rows = [["preset, fastest first", "one device", "one node's host", "fits"]]
    for name, verdict in plan["presets"].items():
        fits = "yes" if verdict["fits"] else "no"
        rows.append([name, in_gib(verdict["device_bytes"]), in_gib(verdict["node_host_bytes"]), fits])
    if plan["accelerator"] == "cpu":
        rows = [[name, host, fits] for name, _device, host, fits in rows]
    return _table(rows)


def _advice(plan: dict[str, Any]) -> str:
    spare = f"with {1 - USABLE_SHARE:.0%} of the memory to spare"
    if not plan["command"]:
        return (
            f"No preset fits {spare}. Shrink the largest parts above: use more ranks or nodes, a smaller "
            "--micro_batch_size, shorter samples, --ema.placement sharded, or LoRA."
        )
    advice = f"The fastest that fits {spare} is {plan['fastest']}:\n\n  {plan['command']}"
    if Path(plan["deepspeed"]).expanduser().is_file():
        verdict = "fits" if plan["fits"] else "does not fit"
        advice += (
            f"\n\n{plan['deepspeed']} itself {verdict}. The preset takes its place, "
            "so give any optimizer, clipping and schedule settings of that file as options."
        )
    return advice


def _table(rows: list[list[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *values in rows:
        cells = [value.rjust(width) for value, width in zip(values, widths[1:], strict=True)]
        lines.append("   ".join([label.ljust(widths[0]), *cells]))
    return "\n".join(lines)
