"""Run scripts with and without dstrainer's line, and compare them. The tests take some variants, a benchmark all."""

import json
from dataclasses import asdict, dataclass, field

import torch

from cases import assert_same_bits
from launching import SUPPORT, run_ranks

SAVED_STEP = 2
# For each run of a variant: its state, and the run that it resumes.
RUNS = {
    "stock": ("stock", None),
    "32-bit": ("adamw", None),
    "8-bit": ("adamw8bit", None),
    "8-bit-resumed": ("adamw8bit", "8-bit"),
    "stock-resumed": ("adamw", "stock"),
}


@dataclass(frozen=True)
class Variant:
    script: str
    stage: int
    lora: bool = False
    precision: str = "fp32"
    zero: dict = field(default_factory=dict, hash=False)

    def __str__(self):
        return f"{self.script}-zero{self.stage}-{self.precision}" + "-lora" * self.lora


def launch(folder, ranks, variants, device="cpu", runs=RUNS):
    cases = []
    for variant in variants:
        for run in runs:
            state, resumed = RUNS[run]
            resume = resumed and str(folder / f"{variant}-{resumed}")
            cases.append(
                asdict(variant) | {"folder": str(folder / f"{variant}-{run}"), "state": state, "resume": resume}
            )
    plan = folder / f"{device}.json"
    plan.write_text(json.dumps(cases))
    return run_ranks(ranks, [SUPPORT / "script_runs.py", plan], device=device, timeout=1500)


def launch_beside_stock(folder, ranks, variants, device):
    """The simulated device computes what the CPU does, so the stock runs, with hazards of their own, stay there."""
    if device == "cpu":
        return launch(folder, ranks, variants)
    launch(folder, ranks, variants, runs=["stock"])
    return launch(folder, ranks, variants, device, runs=list(RUNS)[1:])


def result(folder, variant, run):
    return torch.load(folder / f"{variant}-{run}.pt")


def loss_gap(folder, variant, run):
    """The largest difference from the unmodified script's losses."""
    ours = result(folder, variant, run)["losses"]
    stock = result(folder, variant, "stock")["losses"][-len(ours) :]
    return max(abs(mine - theirs) for mine, theirs in zip(ours, stock, strict=True))


def check_32_bit_state(folder, variant, run="32-bit"):
    ours = result(folder, variant, run)
    stock = result(folder, variant, "stock")
    skipped = len(stock["losses"]) - len(ours["losses"])
    assert skipped == (SAVED_STEP if RUNS[run][1] else 0)
    assert ours["rates"] == stock["rates"][skipped:]
    # In 16 bits the two sum their micro-batches in another order, and a weight may round another way.
    tolerance = 1e-5 if variant.precision == "fp32" else 2e-2
    assert loss_gap(folder, variant, run) <= tolerance
    if "norms" in stock:
        torch.testing.assert_close(ours["norms"], stock["norms"][skipped:], rtol=10 * tolerance, atol=0)
    torch.testing.assert_close(ours["weights"], stock["weights"], rtol=tolerance, atol=5 * tolerance)


def check_8_bit_state(folder, variant):
    ours = result(folder, variant, "8-bit")
    exact = result(folder, variant, "32-bit")
    assert ours["rates"] == exact["rates"]
    assert loss_gap(folder, variant, "8-bit") <= (2e-3 * max(exact["losses"]) if variant.precision == "fp32" else 3e-2)
    assert any(not torch.equal(weight, exact["weights"][name]) for name, weight in ours["weights"].items())


def check_resume(folder, variant):
    unbroken = result(folder, variant, "8-bit")
    resumed = result(folder, variant, "8-bit-resumed")
    assert resumed["losses"] == unbroken["losses"][SAVED_STEP:]
    assert_same_bits(resumed["weights"], unbroken["weights"])
