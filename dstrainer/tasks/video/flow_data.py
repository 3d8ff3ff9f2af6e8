"""VideoFlow's samples: a clip, its prompt, and what the family's denoiser is given beside them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dstrainer.data.video.clip_sampler import Clip
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.errors import UserError
from dstrainer.models.video.encoders import FrozenEncoder
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request


class FlowData(ClipData):
    def make_encoders(self) -> dict[str, FrozenEncoder]:
        return super().make_encoders() | self.task.denoiser.encoders()

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        if self.task.conditioning != "control":
            return super().read_part(data_set, path)
        names = [self.task.control_column.lower()] if self.task.control_column else ["control", "depth"]
        rows = read_rows(path, partners=names, encoding=self.task.encoding)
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
        needed = {"first_frame": "image", "leading_frames": "video", "control": "control"}.get(conditioning)
        request.check(f"Conditioning on {conditioning}", needs=[needed] if needed else [], may_have=["prompt"])
        if needed:
            return self.requested_sample(request, {"video": getattr(request, needed)}, whole=True)
        return {"seed": request.seed, "latents": self.zero_latents(), "prompt": self.prompts.of(request.prompt)}
