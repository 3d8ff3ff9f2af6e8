"""A progress bar on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from dstrainer.api.callback import Callback, TrainerView

logger = logging.getLogger(__name__)


class ProgressDisplay(Callback):
    _bar: tqdm

    def on_start(self, trainer: TrainerView) -> None:
        hidden = not sys.stderr.isatty()
        self._bar = tqdm(
            total=trainer.total_steps, initial=trainer.step, unit="step", dynamic_ncols=True, disable=hidden
        )

    def on_step_end(self, trainer: TrainerView, metrics: Mapping[str, float]) -> None:
        parts = [f"loss {metrics['loss']:.4f}", f"lr {metrics['lr']:.2e}", *_throughput(metrics)]
        self._bar.set_postfix_str(", ".join(parts), refresh=False)
        self._bar.update()

    def on_log(self, trainer: TrainerView, record: Mapping[str, Any]) -> None:
        place = f"step {record['step']}/{trainer.total_steps}"
        if "skipped" in record:
            logger.warning("%s was skipped (%d so far): %s.", place, record["skipped_steps"], record["skipped"])
        elif "step_seconds" in record:
            logger.info("%s  %s", place, _step_line(record), extra={"file_only": not self._bar.disable})
        else:
            values = (f"{name} {_rounded(value)}" for name, value in record.items() if name != "step")
            logger.info("%s  %s", place, "  ".join(values))

    def on_end(self, trainer: TrainerView) -> None:
        self._bar.close()


def _step_line(record: Mapping[str, Any]) -> str:
    line = "loss {loss:.4f}  lr {lr:.2e}  grad_norm {grad_norm:.3g}  {step_seconds:.2f} s".format_map(record)
    return "  ".join([line, *_throughput(record)])


def _throughput(metrics: Mapping[str, float]) -> list[str]:
    parts = []
    if "tokens_per_second" in metrics:
        parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
    elif "samples_per_second" in metrics:
        parts.append(f"{metrics['samples_per_second']:,.2f} samples/s")
    if "tokens_seen" in metrics:
        parts.append(f"{metrics['tokens_seen']:,.0f} tokens seen")
    if "peak_device_bytes" in metrics:
        parts.append(f"device peak {metrics['peak_device_bytes'] / 2**30:.2f} GiB")
    return parts


def _rounded(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
