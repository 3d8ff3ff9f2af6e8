"""VideoFlow's samples: a clip, its prompt, and what the family's denoiser is given beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dstrainer.data.video.clip_sampler import Clip
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.options import DataSet
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.errors import UserError
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request

# What `dstrainer sample` needs under each conditioning.
_INPUTS = {
    "text": [],
    "first_frame": ["image"],
    "first_last_frame": ["image", "last_image"],
    "leading_frames": ["video"],
    "control": ["control"],
}


class FlowData(ClipData):
    takes_loss_masks = True

    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return super().make_encoders() | self.task.denoiser.encoders()

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.task.conditioning != "control":
            return super().read_part(data_set, path)
        names = [self.task.control_column.lower()] if self.task.control_column else ["control", "depth"]
        rows = self.read_rows(path, partners=names)
        for name in names:
            if any(name in row.files for row in rows):
                return [Part(path, rows, data_set.weight, ("video", name))]
        raise UserError(f"{path} has no column {' or '.join(names)} of control videos. See --task.control_column.")

    def prepare(self, clip: Clip) -> dict[str, Any]:
        sample = {"latents": self.encoders.latents_of(clip), "prompt": self.prompts.of(clip.row.prompt)}
        return sample | self.task.denoiser.conditions(clip, self.encoders)

    def largest_sample(self) -> dict[str, Any]:
        latents = self.zero_latents()
        return {"latents": latents, "prompt": self.prompts.zeros()} | self.task.denoiser.zero_conditions(latents)

    def requested(self, request: Request) -> dict[str, Any]:
        conditioning = self.task.conditioning
        needed = _INPUTS[conditioning]
        request.check(f"Conditioning on {conditioning}", needs=needed, may_have=["prompt"])
        if not needed:
            return {
                "seed": request.seed,
                "latents": self.requested_latents(),
                "prompt": self.prompts.of(request.prompt),
            }
        if request.image and self.task.num_frames == 1:
            raise UserError("A single frame is made from the prompt alone, not from --image. Raise --task.num_frames.")
        sample = self.requested_sample(request, {"video": getattr(request, needed[0])}, whole=True)
        if request.last_image:
            sample |= self.prepare(self._ending_in(sample["cut"], request.last_image))
        return sample

    def _ending_in(self, clip: Clip, last_image: str) -> Clip:
        """The clip, with an image or a video's last frame as its own last one, scaled and cropped to its size."""
        file = probe_file(str(Path(last_image).expanduser().absolute()))
        centred = replace(self.sampler, options=replace(self.task.clips, random_crop=False))
        _, _, height, width = clip.box
        end = centred.cut(clip.row, {"video": file}, (1, height, width), 0)
        end.positions = [file.info.frames - 1]
        return _ClipWithEnd(clip.row, clip.files, clip.positions, clip.scaled, clip.box, clip.seed, end=end)


@dataclass(kw_only=True)
class _ClipWithEnd(Clip):
    end: Clip

    def key(self, column: str = "video") -> tuple[object, ...]:
        return (*super().key(column), self.end.key())

    def pixels(self, column: str = "video") -> torch.Tensor:
        return torch.cat([super().pixels(column)[:, :-1], self.end.pixels()], dim=1)
