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
from dstrainer.tasks.unified.precomputed_latents import GivenLatents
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
        if not (modalities := [name for name in MODALITIES if any(name in row.files for row in rows)]):
            raise UserError(f"{path} has no column of auxiliary videos. Name one {', '.join(MODALITIES)}.")
        if len(modalities) == 1:
            return [Part(path, rows, data_set.weight, ("video", modalities[0]), data_set.latents)]
        require(not data_set.latents, "task.data.latents", data_set.latents, "for a manifest of one modality")
        weight = data_set.weight and data_set.weight / len(modalities)
        return [Part(path, [row for row in rows if name in row.files], weight, ("video", name)) for name in modalities]

    def join(self, parts: Sequence[Part], cutter: ClipSampler, *, training: bool) -> Any:
        if any(part.latents for part in parts):
            return GivenLatents(parts, (self.zero_latents().shape, self.zero_prompt().shape))
        return super().join(parts, cutter, training=training)

    def prepare(self, cut: Clip) -> dict[str, Any]:
        modality = list(cut.files)[1]
        return self._sample(self.latents_of(cut), self.latents_of(cut, modality), cut.row.prompt, modality)

    def _sample(self, rgb: Any, auxiliary: Any, prompt: str, modality: str) -> dict[str, Any]:
        prompts = {"prompt": self.prompt_of(prompt), "modality_prompt": self.prompt_of(PROMPTS[modality])}
        return {"rgb": rgb, "auxiliary": auxiliary, "modality": MODALITIES.index(modality)} | prompts

    def encoded(self, batch: Batch) -> dict[str, Tensor]:
        # Without a cache, this spares the text encoder a pass for each sample.
        prompts = [
            self.stacked("prompt", [each.to(self.device)])
            if isinstance(each, Tensor)
            else self.fixed_prompt(each.raw, 1)
            for each in batch["modality_prompt"]
        ]
        rest = super().encoded({name: values for name, values in batch.items() if name != "modality_prompt"})
        return rest | {
            "modality_prompt": torch.cat(prompts),
            "modality": torch.tensor(batch["modality"], device=self.device),
        }

    def largest_batch(self, size: int) -> Batch:
        latents, prompts = (
            dict.fromkeys(_STREAMS, self.zero_latents()),
            dict.fromkeys(("prompt", "modality_prompt"), self.zero_prompt()),
        )
        return self.collate([{"seed": 0, "modality": 0} | latents | prompts] * size)

    def validation_settings(self) -> list[str]:
        return [name for name, weight in vars(self.tasks).items() if weight]

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        given, seeds, weights = self.encoded(batch), batch["seed"], vars(self.tasks)
        task = self.step.setting or self.step.random("task").choices(list(weights), list(weights.values()))[0]
        t = self.draw_times(seeds)
        noises = {
            name: flow_matching.draw_noise(seeds, given[name].shape[1:], self.device, name)
            for name in _SUPERVISED[task]
        }
        streams = given | {name: flow_matching.noised(given[name], noise, t) for name, noise in noises.items()}
        velocities = _velocities(networks, streams, t, self.with_dropout(given["prompt"], seeds))
        losses = {
            name: flow_matching.sample_mse(velocities[name], noise - given[name]).sum()
            for name, noise in noises.items()
        }
        metrics: dict[str, Any] = {f"loss_{name}": loss for name, loss in losses.items()} | {"t": t.sum()}
        if self.step.training:
            metrics |= {f"task/{name}": len(seeds) * (name == task) for name in weights}
            metrics |= {f"modality/{name}": batch["modality"].count(number) for number, name in enumerate(MODALITIES)}
        return Loss(torch.stack(list(losses.values())).sum(), metrics)

    def requested(self, request: Request) -> dict[str, Any]:
        given = "video" if request.video else "control" if request.control else None
        request.check(type(self).__name__, may_have=["prompt", "modality", given or ""])
        modality = request.modality or MODALITIES[0]
        require(modality in MODALITIES, "modality", modality, f"one of {', '.join(MODALITIES)}")
        if given is None:
            zeros = self.zero_latents()
            return self._sample(zeros, zeros, request.prompt, modality) | {"seed": request.seed, "task": "text2all"}
        sample = self.requested_sample(
            request, dict.fromkeys(("video", modality), getattr(request, given)), whole=False
        )
        return sample | {"task": "video2flow" if request.video else "flow2video"}

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        given, options, names = self.encoded(batch), self.samples, _SUPERVISED[batch.get("task", [self.sample_task])[0]]

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            def under(prompt: Tensor) -> Tensor:
                velocities = _velocities(networks, given | dict(zip(names, x.split(1), strict=True)), t[:1], prompt)
                return torch.cat([velocities[name] for name in names])

            if options.guidance == 1:
                return under(given["prompt"])
            return flow_matching.guided(
                under(given["prompt"]), under(self.fixed_prompt(options.negative_prompt, 1)), options.guidance
            )

        noise = torch.cat(
            [flow_matching.draw_noise(batch["seed"], given[name].shape[1:], self.device, name) for name in names]
        )
        latents = flow_matching.euler(
            velocity, noise, flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        )
        return dict(zip(names, self.autoencoder.decode(latents), strict=True))


def _velocities(networks: Networks, streams: dict[str, Tensor], t: Tensor, prompt: Tensor) -> dict[str, Tensor]:
    inputs = streams["rgb"], streams["auxiliary"], t, prompt, streams["modality_prompt"], streams["modality"]
    return {name: each.float() for name, each in zip(_STREAMS, networks["transformer"](*inputs), strict=True)}
