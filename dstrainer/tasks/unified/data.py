"""UnifiedVideoFlow's samples: a clip, and a second view of it."""

import logging
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.options import DataSet
from dstrainer.errors import UnreadableSample, UserError, require
from dstrainer.models.wan.modalities import MODALITIES, PROMPTS
from dstrainer.tasks.unified.precomputed_latents import PrecomputedLatents, modality_prompt_file, read_modality_prompt
from dstrainer.tasks.video.clip_data import ClipData
from dstrainer.tasks.video.data_set_options import as_list
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch

logger = logging.getLogger(__name__)


class UnifiedData(ClipData):
    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        rows = self.read_rows(path, partners=MODALITIES)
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
            prompt_of = partial(self._prompt_beside_latents, training=training)
            data = PrecomputedLatents(parts, self.requested_latents().shape, self.prompts.zeros().shape, prompt_of)
        else:
            data = super().join(parts, sampler, training=training)
        # A bad file must stop the run here. In a loader it would count as one unreadable sample.
        self.chosen_prompts  # noqa: B018
        return data

    @cached_property
    def given_prompts(self) -> dict[str, str | Tensor]:
        """Those of --task.modality_prompts, each a text or the embedding in a file."""
        given: dict[str, str | Tensor] = {}
        for modality, value in self.task.modality_prompts.items():
            is_file = value.lower().endswith(".safetensors")
            given[modality] = self._read_embedding(Path(value).expanduser().absolute(), modality) if is_file else value
        return given

    @cached_property
    def chosen_prompts(self) -> dict[str, str | Tensor]:
        """The prompts that are not the default ones. Latents bring their own, and a modality's first folder decides."""
        of_latents: dict[str, Tensor] = {}
        for data_set in as_list(self.task.data):
            if not data_set.latents:
                continue
            try:
                (part,) = self.read_part(data_set, Path(data_set.path).expanduser().absolute())
                modality = part.columns[1]
                of_latents.setdefault(modality, self._read_embedding(modality_prompt_file(data_set.latents), modality))
            except UserError as error:
                # Training stops at this elsewhere. An export without its embeddings is sampled far from its data.
                logger.warning(
                    "%s Samples lack the prompt that came with the latents, unless --task.modality_prompts.MODALITY "
                    "names a copy of %s.",
                    error,
                    modality_prompt_file(data_set.latents),
                )
        for modality in sorted(of_latents.keys() & self.given_prompts.keys()):
            logger.warning("The prompt of the latents takes the place of --task.modality_prompts.%s.", modality)
        return self.given_prompts | of_latents

    def _modality_prompt(self, modality: str) -> Any:
        """The embedding, cached or pending, that the modality is trained with."""
        prompt = self.chosen_prompts.get(modality, PROMPTS[modality])
        return self.prompts.of(prompt) if isinstance(prompt, str) else prompt

    def _prompt_beside_latents(self, part: Part, *, training: bool) -> Any:
        modality = part.columns[1]
        if not training:
            return self._modality_prompt(modality)
        file = modality_prompt_file(str(part.latents))
        own = self._read_embedding(file, modality)
        if not torch.equal(*self.family.stack_prompts([own, self._modality_prompt(modality)])):
            logger.warning(
                "%s differs from the prompt of the first folder of %s latents. Each folder trains with its own, and "
                "validation and sampling use the first one's.",
                file,
                modality,
            )
        return own

    def _read_embedding(self, file: Path, modality: str) -> Tensor:
        try:
            return read_modality_prompt(file, self.prompts.zeros().shape)
        except UnreadableSample as error:
            raise UserError(f"{error} Restore it: it is the embedding of the {modality} stream's prompt.") from None

    def prepare(self, clip: Clip) -> dict[str, Any]:
        modality = list(clip.files)[1]
        return self._sample(
            self.encoders.latents_of(clip), self.encoders.latents_of(clip, modality), clip.row.prompt, modality
        )

    def _sample(self, rgb: Any, auxiliary: Any, prompt: str, modality: str) -> dict[str, Any]:
        prompts = {"prompt": self.prompts.of(prompt), "modality_prompt": self._modality_prompt(modality)}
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
            zeros = self.requested_latents()
            return self._sample(zeros, zeros, request.prompt, modality) | {"seed": request.seed, "task": "text2all"}
        # The file stands for both streams. The one to generate gives only its shape.
        sample = self.requested_sample(request, {"video": file, modality: file}, whole=False)
        return sample | {"task": "video2flow" if request.video else "flow2video"}
