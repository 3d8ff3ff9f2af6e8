"""What a part finds, in the form that results.json stores."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from .workloads import Side, Workload


@dataclass
class Row:
    """One side's run. A run that failed keeps the figures of the steps that it took."""

    trainer: str
    stage: int
    status: Literal["measured", "skipped", "failed"] = "measured"
    reason: str = ""
    variant: str = ""
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    update_seconds: list[float] = field(default_factory=list)
    # From dstrainer's log.
    optimizer_seconds: list[float] = field(default_factory=list)
    optimizer_wait_seconds: list[float] = field(default_factory=list)
    host_peak_bytes: int = 0
    device_peak_bytes: int = 0
    # For judging the estimates and the deadlines; the report leaves them out.
    estimated_host_bytes: int = 0
    fall_in_available_bytes: int = 0
    wall_seconds: float = 0.0

    @classmethod
    def of(cls, side: Side, **fields: Any) -> "Row":
        return cls(side.trainer, side.stage, variant=side.variant, **fields)


def steady(seconds: list[float], workload: Workload) -> float:
    """The median of the steps after the warm-up."""
    return median(seconds[workload.warmup_steps :])


@dataclass
class Part:
    """`seconds` is None until the part has ended."""

    machine: dict[str, str]
    date: str
    seconds: float | None = None
    failed: bool = False
    notes: list[str] = field(default_factory=list)
    # The fields of a benchmark's Workload.
    workload: dict | None = None
    rows: list[Row] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        if self.failed:
            return "FAILED"
        if self.seconds is None:
            return "unfinished"
        if self.rows and not any(row.status == "measured" for row in self.rows):
            return "nothing measured"
        if any(row.status == "skipped" and row.trainer == "dstrainer" for row in self.rows):
            return "passed, but one of our runs was skipped"
        if any(row.status == "failed" for row in self.rows):
            return "passed, but a peer failed"
        return "passed"
