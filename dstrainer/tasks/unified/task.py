"""A video and a second view of it, each generated from the other or both from text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.data.video.clip_sampler import Clip, ClipSampler
from dstrainer.data.video.dataset import Part
from dstrainer.data.video.manifest import read_rows
from dstrainer.data.video.options import DataSet
from dstrainer.errors import UserError, require
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.wan.modalities import MODALITIES, PROMPTS
from dstrainer.tasks.unified.precomputed_latents import PrecomputedLatents
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, Networks
from dstrainer.tasks.video.text_conditioned_base import WanTask

_STREAMS = ("rgb", "auxiliary")
_SUPERVISED = {"text2all": _STREAMS, "video2flow": ("auxiliary",), "flow2video": ("rgb",)}
_SAMPLING_STEPS = 20


@dataclass(kw_only=True)
class TaskWeights:
    """How often each task is drawn for a step.

    Args:
        text2all: Both streams from the prompt.
        video2flow: The auxiliary stream from the video.
        flow2video: The video from the auxiliary stream.
    """

    text2all: float = 0.5
    video2flow: float = 0.25
    flow2video: float = 0.25


@dataclass(kw_only=True)
class UnifiedVideoFlow(WanTask):
    """Train Wan on RGB and an auxiliary stream, after UnityVideo. A manifest's column names its modality.

    Args:
        tasks: The three tasks' weights.
        sample_task: The task of the sample videos.
    """

    num_frames: int = 17
    height: int = 256
    width: int = 256
    tasks: TaskWeights = field(default_factory=TaskWeights)
    sample_task: Literal["text2all", "video2flow", "flow2video"] = "text2all"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_within(0, 1e9, "tasks.text2all tasks.video2flow tasks.flow2video")
        require(math.fsum(vars(self.tasks).values()), "task.tasks", vars(self.tasks), "above 0 for some task")

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from dstrainer.models.wan.two_stream_transformer import TwoStreamWan

        if self.transformer.config["in_channels"] != self.autoencoder.channels:
            raise UserError(f"{self.transformer} takes a condition on further channels. Give a text-to-video model.")
        model = load_diffusers(TwoStreamWan, self.transformer, context, may_lack=["auxiliary_"])
        if not context.shapes_only and "auxiliary_head.proj_out.weight" not in self.transformer.weights().shapes:
            model.start_auxiliary_stream(context)
        return {"transformer": self.adapted(model, context, model.auxiliary_input, model.auxiliary_head)}

    def read_part(self, data_set: DataSet, path: Path) -> Sequence[Part]:
        rows = read_rows(path, partners=MODALITIES, encoding=self.encoding)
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
            return PrecomputedLatents(parts, self.zero_latents().shape, self.zero_prompt().shape)
        return super().join(parts, sampler, training=training)

    def prepare(self, clip: Clip) -> dict[str, Any]:
        modality = list(clip.files)[1]
        return self._sample(self.latents_of(clip), self.latents_of(clip, modality), clip.row.prompt, modality)

    def _sample(self, rgb: Any, auxiliary: Any, prompt: str, modality: str) -> dict[str, Any]:
        prompts = {"prompt": self.prompt_of(prompt), "modality_prompt": self.prompt_of(PROMPTS[modality])}
        return {"rgb": rgb, "auxiliary": auxiliary, "modality": MODALITIES.index(modality)} | prompts

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        modality_prompts = []
        for prompt in batch["modality_prompt"]:
            if isinstance(prompt, Tensor):
                modality_prompts.append(self.stacked("prompt", [prompt.to(self.device)]))
            else:
                # Without a cache, this spares the text encoder a pass for each sample.
                modality_prompts.append(self.fixed_prompt(prompt.raw, 1))
        inputs = super().encoded({name: values for name, values in batch.items() if name != "modality_prompt"})
        inputs["modality_prompt"] = torch.cat(modality_prompts)
        inputs["modality"] = torch.tensor(batch["modality"], device=self.device)
        return inputs

    def largest_batch(self, size: int) -> Batch:
        latents = dict.fromkeys(_STREAMS, self.zero_latents())
        prompts = dict.fromkeys(("prompt", "modality_prompt"), self.zero_prompt())
        return self.collate([{"seed": 0, "modality": 0} | latents | prompts] * size)

    def validation_settings(self) -> list[str]:
        return [name for name, weight in vars(self.tasks).items() if weight]

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.encoded(batch)
        seeds = batch["seed"]
        weights = vars(self.tasks)
        task = self.step.setting or self.step.random("task").choices(list(weights), list(weights.values()))[0]
        t = self.draw_times(seeds)

        # Only the supervised streams get noise. The other one is the condition.
        noises = {name: self._draw_noise(seeds, inputs, name) for name in _SUPERVISED[task]}
        noisy = {name: flow_matching.add_noise(inputs[name], noise, t) for name, noise in noises.items()}
        velocities = _velocities(networks, inputs | noisy, t, self.with_dropout(inputs["prompt"], seeds))
        losses = {}
        for name, noise in noises.items():
            losses[name] = flow_matching.sample_mse(velocities[name], noise - inputs[name]).sum()

        metrics: dict[str, Any] = {f"loss_{name}": loss for name, loss in losses.items()}
        metrics["t"] = t.sum()
        if self.step.training:
            for name in weights:
                metrics[f"task/{name}"] = len(seeds) if name == task else 0
            for index, name in enumerate(MODALITIES):
                metrics[f"modality/{name}"] = batch["modality"].count(index)
        return Loss(torch.stack(list(losses.values())).sum(), metrics)

    def _draw_noise(self, seeds: list[int], inputs: dict[str, Tensor], stream: str) -> Tensor:
        return flow_matching.draw_noise(seeds, inputs[stream].shape[1:], self.device, stream)

    def requested(self, request: Request) -> dict[str, Any]:
        source = "video" if request.video else "control"
        request.check(type(self).__name__, may_have=["prompt", "modality", source])
        modality = request.modality or MODALITIES[0]
        require(modality in MODALITIES, "modality", modality, f"one of {', '.join(MODALITIES)}")
        file = request.video or request.control
        if not file:
            zeros = self.zero_latents()
            return self._sample(zeros, zeros, request.prompt, modality) | {"seed": request.seed, "task": "text2all"}
        # The file stands for both streams. The one to generate gives only its shape.
        sample = self.requested_sample(request, {"video": file, modality: file}, whole=False)
        return sample | {"task": "video2flow" if request.video else "flow2video"}

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        inputs = self.encoded(batch)
        options = self.samples
        task = batch["task"][0] if "task" in batch else self.sample_task
        names = _SUPERVISED[task]

        def velocity(x: Tensor, t: Tensor, prompt: Tensor) -> Tensor:
            # The generated streams lie along x's batch dimension.
            noisy = dict(zip(names, x.split(1), strict=True))
            velocities = _velocities(networks, inputs | noisy, t[:1], prompt)
            return torch.cat([velocities[name] for name in names])

        def guided_velocity(x: Tensor, t: Tensor) -> Tensor:
            conditional = velocity(x, t, inputs["prompt"])
            if options.guidance == 1:
                return conditional
            unconditional = velocity(x, t, self.fixed_prompt(options.negative_prompt, 1))
            return flow_matching.apply_guidance(conditional, unconditional, options.guidance)

        noise = torch.cat([self._draw_noise(batch["seed"], inputs, name) for name in names])
        times = flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        latents = flow_matching.euler(guided_velocity, noise, times)
        return dict(zip(names, self.autoencoder.decode(latents), strict=True))


def _velocities(networks: Networks, inputs: dict[str, Tensor], t: Tensor, prompt: Tensor) -> dict[str, Tensor]:
    """Each stream's velocity, in fp32."""
    rgb, auxiliary = networks["transformer"](
        inputs["rgb"], inputs["auxiliary"], t, prompt, inputs["modality_prompt"], inputs["modality"]
    )
    return {"rgb": rgb.float(), "auxiliary": auxiliary.float()}
