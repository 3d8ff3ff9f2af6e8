"""UnifiedVideoFlow's samples: a clip, and a second view of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.errors import UserError, require
from dstrainer.models.wan.modalities import MODALITIES, PROMPTS
from dstrainer.tasks.unified.precomputed_latents import PrecomputedLatents
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch


class UnifiedData(ClipData):
    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        rows = read_rows(path, partners=MODALITIES, encoding=self.task.encoding)
        columns = set().union(*(row.files for row in rows))
        modalities = [name for name in MODALITIES if name in columns]
        if not modalities:
            raise UserError(f"{path} has no column of auxiliary videos. Name one {', '.join(MODALITIES)}.")
        if len(modalities) == 1:
            return [Part(path, rows, data_set.weight, ("video", modalities[0]), data_set.latents)]
        require(not data_set.latents, "task.data.latents", data_set.latents, "for a manifest of one modality")
        weight = data_set.weight / len(modalities) if data_set.weight else data_set.weight
        parts = []
        for modality in modalities:
            modality_rows = [row for row in rows if modality in row.files]
            parts.append(Part(path, modality_rows, weight, ("video", modality)))
        return parts

    def join(self, parts: Sequence[Part], sampler: ClipSampler, *, training: bool) -> Any:
        if any(part.latents for part in parts):
            return PrecomputedLatents(parts, self.zero_latents().shape, self.prompts.zeros().shape)
        return super().join(parts, sampler, training=training)

    def prepare(self, clip: Clip) -> dict[str, Any]:
        modality = list(clip.files)[1]
        return self._sample(
            self.encoders.latents_of(clip), self.encoders.latents_of(clip, modality), clip.row.prompt, modality
        )

    def _sample(self, rgb: Any, auxiliary: Any, prompt: str, modality: str) -> dict[str, Any]:
        prompts = {"prompt": self.prompts.of(prompt), "modality_prompt": self.prompts.of(PROMPTS[modality])}
        return {"rgb": rgb, "auxiliary": auxiliary, "modality": MODALITIES.index(modality)} | prompts

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        modality_prompts = []
        for prompt in batch["modality_prompt"]:
            if isinstance(prompt, Tensor):
                modality_prompts.append(self.family.stack_prompts([prompt.to(self.task.device)]))
            else:
                # Without a cache, this spares the text encoder a pass for each sample.
                modality_prompts.append(self.prompts.fixed(prompt.raw, 1))
        inputs = super().encoded({name: values for name, values in batch.items() if name != "modality_prompt"})
        inputs["modality_prompt"] = torch.cat(modality_prompts)
        inputs["modality"] = torch.tensor(batch["modality"], device=self.task.device)
        return inputs

    def largest_sample(self) -> dict[str, Any]:
        latents = dict.fromkeys(("rgb", "auxiliary"), self.zero_latents())
        prompts = dict.fromkeys(("prompt", "modality_prompt"), self.prompts.zeros())
        return {"modality": 0} | latents | prompts

    def requested(self, request: Request) -> dict[str, Any]:
        source = "video" if request.video else "control"
        request.check(type(self.task).__name__, may_have=["prompt", "modality", source])
        modality = request.modality or MODALITIES[0]
        require(modality in MODALITIES, "modality", modality, f"one of {', '.join(MODALITIES)}")
        file = request.video or request.control
        if not file:
            zeros = self.zero_latents()
            return self._sample(zeros, zeros, request.prompt, modality) | {"seed": request.seed, "task": "text2all"}
        # The file stands for both streams. The one to generate gives only its shape.
        sample = self.requested_sample(request, {"video": file, modality: file}, whole=False)
        return sample | {"task": "video2flow" if request.video else "flow2video"}
