"""A plan as JSON and as text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dstrainer.plan.advice import as_word, cache_command, changed_options, remedies, train_command
from dstrainer.plan.estimate import Estimate
from dstrainer.plan.hardware import USABLE_SHARE
from dstrainer.plan.parameter_shapes import Inventory
from dstrainer.plan.planner import Plan
from dstrainer.plan.spilling import WRITE_BYTES_PER_SECOND
from dstrainer.plan.state_sizes import disk_bytes, file_sizes
from dstrainer.utils.sizes import in_gib
from dstrainer.utils.text import aligned
from dstrainer.zero.config.settings import Settings
from dstrainer.zero.memory_model import DEVICE, HOST

_PARTS = (
    "weights",
    "masters",
    "gradients",
    "moments",
    "ema",
    "buckets",
    "disk_buffers",
    "activations",
    "temporaries",
    "other",
    "encoding",
    "pinning",
    "process",
)
_HIDDEN_WHEN_EMPTY = ("disk_buffers", "other", "encoding", "pinning")
_LABELS = {
    "ema": "EMA",
    "disk_buffers": "buffers for the disk",
    "other": "other models",
    "encoding": "an encoder at work",
    "pinning": "rounding of pinned memory",
    "process": "Python and libraries",
}
_PHASES = {"start-up": "at start-up", "passes": "in the passes", "encoding": "in an encoder", "update": "in the update"}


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
        "state_on_disk": _state_on_disk(plan, settings, estimate),
        "networks": _parameter_counts(plan.inventory),
        "accelerator": "cpu" if plan.layout.on_cpu else "cuda",
        "ranks": plan.layout.ranks,
        "ranks_per_node": plan.layout.ranks_per_node,
        "deepspeed": settings.config.deepspeed,
        "precision": settings.config.precision,
        "micro_batch_size": settings.micro_batch_size,
        "accumulation": settings.accumulation,
        "presets": {name: _verdict(plan, each) for name, each in plan.presets.items()},
        "fastest": plan.choice.settings.config.deepspeed if plan.choice else None,
        "choice": _choice(plan),
        "cache_command": cache_command(plan, train_words),
        "command": train_command(plan, train_words),
        "remedies": remedies(plan) if plan.presets and not plan.choice else [],
    }


def _choice(plan: Plan) -> dict[str, Any] | None:
    if plan.choice is None:
        return None
    settings, estimate, _ = plan.choice
    return {
        **_verdict(plan, estimate),
        "changes": changed_options(plan.settings, plan.choice),
        "micro_batch_size": settings.micro_batch_size,
        "accumulation": settings.accumulation,
        "state_on_disk": _state_on_disk(plan, settings, estimate),
    }


def _state_on_disk(plan: Plan, settings: Settings, estimate: Estimate) -> dict[str, Any] | None:
    """What the state asks of the fullest node's drive."""
    spill = estimate.node_spill
    if not spill.total:
        return None
    per_step = spill.written_per_step(settings)
    in_all = per_step * plan.steps if plan.steps else None
    return {
        "folder": str(settings.spill_dir),
        "bytes": spill.total,
        "written_bytes_per_step": per_step,
        "write_seconds_per_step": per_step / WRITE_BYTES_PER_SECOND,
        "steps": plan.steps,
        "written_bytes": in_all,
        "drive_tbw": plan.hardware.drive_tbw,
        "drive_life_steps": int(plan.hardware.drive_tbw * 1e12 / per_step),
        "drive_life_used": in_all / (plan.hardware.drive_tbw * 1e12) if in_all else None,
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
    sections = [aligned(rows | _disk_rows(plan["state_on_disk"])), _memory_table(plan)]
    if plan["activations_problem"]:
        sections.append(f"Activations are not counted, so the run needs more than this: {plan['activations_problem']}")
    if plan["presets"]:
        sections += [_preset_table(plan), _advice(plan)]
    return "\n\n".join(sections)


def _disk_rows(disk: dict[str, Any] | None) -> dict[str, str]:
    if disk is None:
        return {}
    life = f"a drive rated for {disk['drive_tbw']:,g} TB written (--drive_tbw)"
    if disk["steps"]:
        life = f"{disk['steps']:,} steps use {disk['drive_life_used']:.2%} of {life}"
    else:
        life = f"{disk['drive_life_steps']:,} steps use up {life}"
    return {
        "state on disk": f"{in_gib(disk['bytes'])} a node, in {disk['folder']}",
        "written a step": f"{in_gib(disk['written_bytes_per_step'])}, which takes "
        f"{disk['write_seconds_per_step']:.1f} s at {WRITE_BYTES_PER_SECOND / 1e9:g} GB/s",
        "drive life": life,
    }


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
    rows = [["these options under", "one device", "one node's host", "fits"]]
    for name, verdict in plan["presets"].items():
        fits = "yes" if verdict["fits"] else "no"
        rows.append([name, in_gib(verdict["device_bytes"]), in_gib(verdict["node_host_bytes"]), fits])
    if plan["accelerator"] == "cpu":
        rows = [[name, host, fits] for name, _device, host, fits in rows]
    return _table(rows)


def _advice(plan: dict[str, Any]) -> str:
    spare = f"with {1 - USABLE_SHARE:.0%} of the memory to spare"
    choice = plan["choice"]
    if choice is None:
        tried = f"No preset fits {spare}."
        return f"{tried} These would help:\n\n  " + "\n  ".join(plan["remedies"])
    if not choice["changes"]:
        return f"The run fits as it is, {spare}, and nothing faster does:\n\n  {plan['command']}"
    rows = {"change": ", ".join(f"--{name} {as_word(value)}" for name, value in choice["changes"].items())}
    rows["batch"] = f"{choice['micro_batch_size']} a micro-batch, {choice['accumulation']} accumulated"
    if choice["device_bytes"]:
        rows["one device"] = in_gib(choice["device_bytes"])
    rows["one node's host"] = in_gib(choice["node_host_bytes"])
    rows |= _disk_rows(choice["state_on_disk"])
    commands = "\n  ".join(filter(None, [plan["cache_command"], plan["command"]]))
    advice = f"The fastest that fits {spare} is {plan['fastest']}:\n\n{aligned(rows)}\n\n  {commands}"
    if any(name.startswith(("task.quantize", "task.vae_")) for name in choice["changes"]):
        advice += "\n\nQuantized weights and a tiled 16-bit VAE change the results a little. Nothing fits without."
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
