"""The video loader: decoding beside a plain full decode, a cached epoch's wait, and a start on 100,000 rows.

    python benchmarks/video_data.py

It needs Debian's python3-imageio for its real clip. The exit status is 1 on a miss.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import torch

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import ClipSet, Part
from dstrainer.data.video.encode import as_mp4
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import Clips
from dstrainer.demo.tiny_wan import write_tiny_wan
from dstrainer.tasks import VideoFlow
from large_llama import report
from learn_video import REAL_CLIPS
from tiny_runs import train

CLIP, ROWS = REAL_CLIPS / "cockatoo.mp4", 100_000


def clips_in(path: Path, length: int, side: int, **options: object) -> ClipSet:
    return ClipSet(
        [Part(path, read_rows(path, captions=False))],
        ClipSampler((length, side, side), 16, 4, Clips(**options)),
        Clip.pixels,
    )


def per_second(action: Callable[[int], object], times: int) -> float:
    started = time.perf_counter()
    for number in range(times):
        action(number)
    return times / (time.perf_counter() - started)


def decode_whole(_: int) -> None:
    with av.open(str(CLIP)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])


def decoding() -> dict[str, bool]:
    plain, verdicts = per_second(decode_whole, 3), {}
    for title, options in {
        "from the start": {},
        "from anywhere": {"random_start": True},
        "evenly": {"frames": "even"},
    }.items():
        data = clips_in(CLIP, 17, 256, **options)
        ours = per_second(lambda number, data=data: data.variant(0, number), 8)
        verdicts[
            f"17 frames {title}: {ours:.1f} clips a second, {ours / plain:.1f} times a full decode's {plain:.2f}"
        ] = ours > plain
    return verdicts


def cached_epoch(folder: Path) -> dict[str, bool]:
    (folder / "m.csv").write_text("\n".join(["video,prompt", *[f"{CLIP},a bird"] * 256]))
    sizes = {"num_frames": 17, "height": 128, "width": 128, "clips": Clips(random_start=True, variants=4)}
    options = {
        "model": str(write_tiny_wan(folder / "wan", "2.1")),
        "data": str(folder / "m.csv"),
        "cache": str(folder / "cache"),
    }
    train(VideoFlow(**options, **sizes), folder / "run", 96, 4, 1e-3)
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()][32:]
    share = sum(line["data_seconds"] for line in lines) / sum(line["step_seconds"] for line in lines)
    return {f"A cached epoch waits for data {share:.1%} of the time, without workers (target 5%)": share < 0.05}


def start_up(folder: Path) -> dict[str, bool]:
    content, seconds, opened = as_mp4(torch.zeros(3, 5, 16, 16), 16), [], [0]
    for number in range(ROWS):
        (folder / f"{number}.mp4").write_bytes(content)
    (folder / "rows.csv").write_text(
        "\n".join(["video,prompt", *(f"{number}.mp4,clip {number}" for number in range(ROWS))])
    )
    sys.addaudithook(
        lambda event, details: event == "open" and str(details[0]).endswith(".mp4") and opened.append(opened.pop() + 1)
    )
    for _ in range(2):
        started = time.perf_counter()
        clips_in(folder / "rows.csv", 5, 16)
        seconds.append(time.perf_counter() - started)
        opened.append(0)
    first = f"{seconds[0]:.1f} s and {opened[0]:,} clips opened at first"
    return {f"{ROWS:,} rows: {first}, then {seconds[1]:.1f} s and {opened[1]}": opened[1] == 0}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["DSTRAINER_CACHE"] = folder
        return 0 if report(decoding() | cached_epoch(Path(folder)) | start_up(Path(folder))) else 1


if __name__ == "__main__":
    sys.exit(main())
