"""Does `plan` find a setting for the large Wans on one 24 GB card, at 480 x 832 x 81?

    python benchmarks/video_plan.py

The models have the published sizes of transformer, VAE and UMT5, and no weights. The exit status is 1 on a miss.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiny_runs  # noqa: F401 (sets the environment)
from large_llama import report

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from dstrainer.demo.write_folder import write_demo
from planning import plan_of
from videos import published_wan

GIB = 2**30
RUN = {
    "task": "VideoFlow",
    "task.data": "none",
    "task.num_frames": 81,
    "task.height": 480,
    "task.width": 832,
    "precision": "bf16",
    "global_batch_size": 8,
    "max_steps": 2000,
    "device_memory": "24GB",
}
# Each run's model, its billions of parameters, and its options.
RUNS: dict[str, tuple[str, float, dict[str, Any]]] = {
    "14B LoRA, 64 GB": ("14b", 14.29, {"host_memory": "64GB", "task.lora.rank": 32}),
    "full 5B, 64 GB": ("5b", 5.0, {"host_memory": "64GB"}),
    "full 14B, 96 GB": ("14b", 14.29, {"host_memory": "96GB"}),
}


def verdicts(folder: Path) -> Iterator[tuple[str, bool]]:
    for number, (name, (model, billions, options)) in enumerate(RUNS.items()):
        pipeline = published_wan(folder / "demo", model, folder / str(number))
        plan = plan_of(RUN | {"task.model": pipeline} | options)
        counts = plan["networks"]["transformer"]
        found = max(counts["trained"], counts["frozen"]) / 1e9
        is_counted = plan["activations_counted"] and abs(found - billions) < 0.01
        yield f"{name}: {found:.2f}B parameters, and {plan['disk_bytes'] / GIB:.1f} GiB of run folder", is_counted
        yield f"{name}: {described(plan['choice'])}", bool(plan["choice"])


def described(choice: dict[str, Any] | None) -> str:
    if not choice:
        return "nothing fits"
    spilled = (choice["state_on_disk"] or {"bytes": 0})["bytes"]
    sizes = {"device": choice["device_bytes"], "host": choice["node_host_bytes"], "drive": spilled}
    return ", ".join(f"{place} {size / GIB:.1f} GiB" for place, size in sizes.items()) + f", with {choice['changes']}"


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        write_demo(Path(scratch) / "demo", (2, 1), vae_steps=0)
        return 0 if report(dict(verdicts(Path(scratch)))) else 1


if __name__ == "__main__":
    sys.exit(main())
