"""report.md, and results.json, from which a later call takes the earlier parts."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from . import SetupError
from .results import Part, Row, steady
from .workloads import GIB, Side, Workload

_SIMULATED = (
    "**This ran on the simulated device, on CPUs and at a tiny size. Its times mean nothing, nor do its speeds, peaks "
    "and ratios.** It shows only that the check runs to its end."
)
_METHOD = """\
## Method

- Every side trains the same random weights on the same tokens, in bf16 on one GPU, with gradient checkpointing, AdamW
  and clipping. Each step repeats the batch, so the losses should fall alike.
- dstrainer runs its `zero2_offload` and `zero3_offload` presets, with 8-bit moments, split masters, an overlapped
  update and its sliced loss. The peers have 32-bit moments, transformers' own loss, pinned memory, and the bucket sizes
  that transformers gives for `auto`. ZeRO-Offload uses `DeepSpeedCPUAdam`.
- Times are medians of the steps after the warm-up. A step runs from one device sync to the next.
- The update runs from the end of the step's last backward pass on the device to the end of the step. It leaves out
  what a side hides behind its passes, as Reflow does; Reflow computes a clipped step's update twice. For dstrainer it
  is at least the log's `optimizer_wait_seconds`, which counts the waits within the forward pass too.
- Runs whose losses must be equal use torch's deterministic kernels, which are slower.
- The host peak is the process's largest resident size. The device peak is torch's largest allocated size. Both include
  the start-up.
"""
# Two sides' losses may differ by rounding, and by this share of their fall, since their moments differ in precision.
_LOSS_ROUNDING = 0.02
_LOSS_SHARE_OF_FALL = 0.15


class Report:
    def __init__(self, folder: Path, simulated: bool) -> None:
        self.markdown_file = folder / "report.md"
        self.log_file = folder / "log.txt"
        self._results_file = folder / "results.json"
        self._simulated = simulated
        self._parts: dict[str, Part] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.log_file.touch()
            if self._results_file.exists():
                self._load()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(f"cannot keep the report in {folder}: {error!r}. Give another --out.") from None

    def start_part(self, name: str, machine: dict[str, str]) -> Part:
        """Add an empty part, in place of any earlier one of that name."""
        self._parts[name] = Part(machine, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC")
        self.write()
        return self._parts[name]

    def write(self) -> None:
        parts = {name: asdict(part) for name, part in self._parts.items()}
        _replace(self._results_file, json.dumps({"simulated": self._simulated, "parts": parts}, indent=1))
        _replace(self.markdown_file, "\n\n".join(self._blocks()))

    def _load(self) -> None:
        stored = json.loads(self._results_file.read_text(encoding="utf-8"))
        if stored["simulated"] != self._simulated:
            raise SetupError(f"{self.markdown_file} would mix simulated and real results. Give another --out.")
        for name, fields in stored["parts"].items():
            rows = [Row(**row) for row in fields.pop("rows")]
            self._parts[name] = Part(**fields, rows=rows)

    def _blocks(self) -> list[str]:
        blocks = ["# GPU check"]
        if self._simulated:
            blocks.append(_SIMULATED)
        summary = []
        for name, part in self._parts.items():
            seconds = "" if part.seconds is None else f"{part.seconds:.0f}"
            summary.append([name, part.verdict, part.date, seconds])
        blocks.append(_table(["Part", "Result", "Started", "Seconds"], summary))

        machine = None
        for name, part in self._parts.items():
            if part.machine != machine:
                blocks.append("## Machine" if machine is None else "## Machine of the following parts")
                blocks.append(_table(["", ""], [list(item) for item in part.machine.items()]))
                machine = part.machine
            blocks.append(f"## {name}")
            if part.workload:
                blocks += _benchmark_blocks(part, Workload(**part.workload))
            if part.notes:
                blocks.append("\n".join(f"- {note}" for note in part.notes))
        return [*blocks, _METHOD]


def _benchmark_blocks(part: Part, workload: Workload) -> list[str]:
    introduction = (
        f"{workload.name} with {workload.layers} layers and {workload.parameters:,} parameters. A step is "
        f"{workload.accumulation} micro-batches of {workload.micro_batch_size} x {workload.seq_len} tokens. "
        f"{workload.steps} steps, of which {workload.warmup_steps} warm up."
    )
    columns = ["Tokens/s", "Update, s", "Host peak, GiB", "Device peak, GiB", "First loss", "Last loss"]
    lines = []
    for row in part.rows:
        result = f"{row.status}: {row.reason}" if row.reason else row.status
        lines.append([_name(row), *_figures(row, workload), result])
    blocks = [introduction, _table(["Side", *columns, "Result"], lines)]

    # A run that was ended after its warm-up has figures too.
    timed = [row for row in part.rows if len(row.losses) > workload.warmup_steps]
    ratios = []
    for ours in timed:
        for peer in timed:
            if ours.trainer == "dstrainer" != peer.trainer and ours.stage == peer.stage:
                ratios.append([_name(peer), *_ratios(ours, peer, workload)])
    if ratios:
        header = ["dstrainer divided by", "Tokens/s", "Update time", "Host peak", "Device peak", "Losses"]
        blocks.append(_table(header, ratios))
    return blocks


def _figures(row: Row, workload: Workload) -> list[str]:
    if len(row.losses) <= workload.warmup_steps:
        return [""] * 6
    return [
        f"{workload.tokens_per_step / steady(row.step_seconds, workload):,.0f}",
        f"{steady(row.update_seconds, workload):.3f}",
        f"{row.host_peak_bytes / GIB:.2f}",
        f"{row.device_peak_bytes / GIB:.2f}",
        f"{row.losses[0]:.3f}",
        f"{row.losses[-1]:.3f}",
    ]


def _ratios(ours: Row, peer: Row, workload: Workload) -> list[str]:
    ratios = (
        steady(peer.step_seconds, workload) / steady(ours.step_seconds, workload),
        steady(ours.update_seconds, workload) / steady(peer.update_seconds, workload),
        ours.host_peak_bytes / peer.host_peak_bytes,
        ours.device_peak_bytes / peer.device_peak_bytes,
    )
    last = min(len(ours.losses), len(peer.losses)) - 1
    tolerance = _LOSS_ROUNDING + _LOSS_SHARE_OF_FALL * (peer.losses[0] - peer.losses[last])
    start_alike = abs(ours.losses[0] - peer.losses[0]) <= _LOSS_ROUNDING
    end_alike = abs(ours.losses[last] - peer.losses[last]) <= tolerance
    agreement = "agree" if start_alike and end_alike else "**DIFFER**"
    return [*(f"{ratio:.2f}" for ratio in ratios), agreement]


def _name(row: Row) -> str:
    return Side(row.trainer, row.stage, variant=row.variant).name


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for cells in (header, ["---"] * len(header), *rows):
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def _replace(file: Path, text: str) -> None:
    """A kill must leave the old text or the new."""
    partial = file.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)
