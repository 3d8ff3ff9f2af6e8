"""Do the three video tasks learn from real clips, with tiny models in both VAE styles?

    python benchmarks/learn_video.py [2.1] [2.2]

The clips are crops of the two videos of Debian's python3-imageio; the held-out ones show later frames. The exit status
is 1 on a miss.
"""

import random
import sys
import tempfile
from pathlib import Path

import torch

from dstrainer.data.video.decode import Media, probe, read_frames
from dstrainer.data.video.encode import as_mp4, to_float
from dstrainer.data.video.options import Clips
from dstrainer.demo.tiny_wan import write_tiny_wan
from dstrainer.tasks import LatentUpsampler, UnifiedVideoFlow, VideoFlow
from large_llama import report
from tiny_runs import train

REAL_CLIPS = Path("/usr/lib/python3/dist-packages/imageio/resources/images")
FRAMES, SIDE = 5, 64


def write_clips(folder: Path) -> torch.Tensor:
    """The auxiliary stream is a clip's brightness, inverted."""
    draws, clips, rows = random.Random(0), [], {"train": [], "val": []}
    for name in ("cockatoo", "realshort"):
        facts = probe(media := Media(str(REAL_CLIPS / f"{name}.mp4")))
        video = torch.from_numpy(read_frames(media, facts, range(facts.frames), (96, 160))).permute(3, 0, 1, 2)
        for split, frames in zip(rows, video.tensor_split([facts.frames * 3 // 4], 1), strict=True):
            for number in range(48 if split == "train" else 8):
                start, top, left = (
                    draws.randint(0, size - part)
                    for size, part in zip(frames.shape[1:], (FRAMES, SIDE, SIDE), strict=True)
                )
                clips.append(to_float(frames[:, start : start + FRAMES, top : top + SIDE, left : left + SIDE]))
                (folder / f"{name}-{split}-{number}.mp4").write_bytes(as_mp4(clips[-1], 16))
                (folder / f"{name}-{split}-{number}-aux.mp4").write_bytes(
                    as_mp4(-clips[-1].mean(0).expand(3, -1, -1, -1), 16)
                )
                rows[split].append(f"{name}-{split}-{number}.mp4,{name}-{split}-{number}-aux.mp4,{name}")
    for split, lines in rows.items():
        (folder / f"{split}.csv").write_text("\n".join(["video,depth,prompt", *lines]))
    return torch.stack(clips[:48] + clips[56:104])


def main() -> int:
    verdicts = {}
    with tempfile.TemporaryDirectory() as scratch:
        clips = write_clips(folder := Path(scratch))
        for style in sys.argv[1:] or ("2.1", "2.2"):
            write_tiny_wan(folder / style, style, clips, captions=["cockatoo realshort"])
            files = {"model": style, "data": "train.csv", "val_data": "val.csv", "cache": "cache"}
            shared = {name: str(folder / file) for name, file in files.items()}
            shared |= {"num_frames": FRAMES, "height": SIDE, "width": SIDE, "clips": Clips()}
            for task in (
                VideoFlow(**shared, text_length=4),
                UnifiedVideoFlow(**shared, text_length=4),
                LatentUpsampler(**shared, channels=32, blocks=1),
            ):
                name = f"{type(task).__name__}, Wan {style}"
                before, after = train(task, folder / name, 400, 8, 4e-3)
                first, last = before["val_loss"], after["val_loss"]
                verdicts[f"{name}: held-out loss {first:.2f} to {last:.2f} (target: a third less)"] = (
                    last <= first * 2 / 3
                )
                if interpolated := after.get("val_interpolation_loss"):
                    verdicts[f"{name}: {last:.2f} beside {interpolated:.2f} for interpolation"] = last < interpolated
    return 0 if report(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
