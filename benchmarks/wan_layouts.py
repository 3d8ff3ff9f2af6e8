"""Does every Wan train in every layout as it does in diffusers?

    python benchmarks/wan_layouts.py [--cases t2v 5b ...] [--layouts wan-ai fp8 ...]

For tiny random models in the real file layouts, it compares:

- loss: VideoFlow's, with that of the velocity that diffusers' pipeline hands to its scheduler;
- ranks: the losses and gradient norms of two ZeRO-3 ranks, with those of one ZeRO-2 rank;
- held out: the validation loss after training, with that before;
- sample: `dstrainer sample`'s pixels from the export, with those of diffusers' pipeline from the same export.

The exit status is 1 on a miss.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from itertools import product
from pathlib import Path
from unittest import mock

import torch

import tiny_runs  # noqa: F401 (it selects the CPU and one thread)
from large_llama import report

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from diffusers import WanTransformer3DModel

from cases import RunLog, train_all, train_here
from dstrainer.demo.write_folder import write_demo
from dstrainer.tasks import VideoFlow
from dstrainer.tasks.video.options import Request, Sampling
from dstrainer.tasks.video.sample_from_export import generate_from
from videos import as_run
from wan_files import EXPERTS, WanFiles
from wan_judge import CASES, LAYOUTS, as_picture, loss_and_judge, pipeline_video, task_options

STEPS = 3
# The times 1, 0.91 and 0.71, of which each of A14B's experts has some.
SAMPLING_STEPS = 3


def job(files: WanFiles, case: str, layout: str, ranks: int) -> dict[str, object]:
    options = task_options(files, case, layout, cache=str(files.folder / "cache" / case / layout))
    return as_run("VideoFlow", options, max_steps=STEPS) | {
        "optimizer.name": "adamw",
        "validation.at_start": True,
        "deepspeed": "zero3" if ranks == 2 else "zero2",
        "output_dir": run_of(files, case, layout, ranks).folder,
    }


def run_of(files: WanFiles, case: str, layout: str, ranks: int) -> RunLog:
    return RunLog(files.folder / "runs" / f"{case}-{layout}-{ranks}")


def between_runs(one: RunLog, two: RunLog) -> float:
    names = ("loss", "val_loss", "grad_norm")
    return max(abs(a - b) for name in names for a, b in zip(one.column(name), two.column(name), strict=True))


def between_samples(files: WanFiles, case: str, layout: str, export: Path) -> float:
    model, conditioning, expert = CASES[case]
    task = VideoFlow(**task_options(files, case, layout, samples=Sampling(steps=SAMPLING_STEPS)))
    pixels = task.val_data()[0]["cut"].pixels()
    request = Request(prompt="a red disc")
    for name, frame in {"text": [], "first_frame": [("image", 0)]}.get(
        conditioning, [("image", 0), ("last_image", -1)]
    ):
        as_picture(pixels[:, frame]).save(path := export.parent / f"{name}.png")
        setattr(request, name, str(path))
    ours = generate_from(task, export, request)["video"]
    pipeline = files.pipeline(model)
    with mock.patch.object(pipeline, EXPERTS[expert or "high"], WanTransformer3DModel.from_pretrained(export)):
        theirs = pipeline_video(pipeline, case, request.prompt, pixels, request.seed, SAMPLING_STEPS)
    return float((ours - theirs).abs().max())


def measure(files: WanFiles, case: str, layout: str) -> tuple[float, float, float, float]:
    actual, expected = loss_and_judge(files, case, layout)
    with contextlib.redirect_stdout(io.StringIO()):
        train_here(job(files, case, layout, 1))
    one, two = (run_of(files, case, layout, ranks) for ranks in (1, 2))
    before, after = two.column("val_loss")
    sample = between_samples(files, case, layout, two.folder / "final")
    return abs(actual - expected), between_runs(one, two), after / before, sample


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    arguments = parser.parse_args()
    pairs = list(product(arguments.cases, arguments.layouts))
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_demo(folder / "demo", (6, 3), vae_steps=0)
        files = WanFiles(folder, folder / "demo")
        train_all(2, [job(files, case, layout, 2) for case, layout in pairs], folder / "runs")
        print(f"{'model':<15}{'layout':<11}{'loss':>9}{'ranks':>9}{'held out':>10}{'sample':>9}")
        for case, layout in pairs:
            rows.append(row := measure(files, case, layout))
            print("{:<15}{:<11}{:>9.1e}{:>9.1e}{:>10.3f}{:>9.1e}".format(case, layout, *row), flush=True)
    loss, ranks, held_out, sample = torch.tensor(rows).amax(0).tolist()
    return report(
        {
            f"the loss is diffusers' to 1e-5: {loss:.1e}": loss < 1e-5,
            f"two ZeRO-3 ranks equal one to 1e-5: {ranks:.1e}": ranks < 1e-5,
            f"the held-out loss falls by 1% in {STEPS} steps: to at most {held_out:.3f} of itself": held_out < 0.99,
            f"the export's sample is diffusers' to 1e-3: {sample:.1e}": sample < 1e-3,
        }
    )


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
