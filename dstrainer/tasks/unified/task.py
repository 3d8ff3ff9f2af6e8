"""A video and a second view of it, each generated from the other or both from text."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import xxhash
from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.errors import UserError, require
from dstrainer.models.families import family_of
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.wan.family import WanFamily, as_wan
from dstrainer.models.wan.modalities import MODALITIES, modality_prompt_asset
from dstrainer.tasks.unified.data import UnifiedData
from dstrainer.tasks.unified.precomputed_latents import embedding_file_bytes
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.clip_task import ClipTask
from dstrainer.tasks.video.task import Batch, Networks
from dstrainer.tasks.video.transformer_options import TransformerOptions, check_transformer_options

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
class UnifiedVideoFlow(TransformerOptions, ClipTask):
    """Train Wan on RGB and an auxiliary stream, after UnityVideo. A manifest's column names its modality.

    Args:
        tasks: The three tasks' weights.
        sample_task: The task of the sample videos.
        modality_prompts: The auxiliary stream's prompt by modality, such as `{depth: "A depth map; near is bright."}`,
            or a .safetensors file that has its embedding as `emb`. By default it is the modality's name in a few words.
    """

    num_frames: int = 17
    height: int = 256
    width: int = 256
    tasks: TaskWeights = field(default_factory=TaskWeights)
    sample_task: Literal["text2all", "video2flow", "flow2video"] = "text2all"
    modality_prompts: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transformer_options(self)
        self.require_within(0, 1e9, "tasks.text2all tasks.video2flow tasks.flow2video")
        require(math.fsum(vars(self.tasks).values()), "task.tasks", vars(self.tasks), "above 0 for some task")
        for modality, prompt in self.modality_prompts.items():
            require(modality in MODALITIES, "task.modality_prompts", modality, f"one of {', '.join(MODALITIES)}")
            require(prompt, f"task.modality_prompts.{modality}", prompt, "a text or a .safetensors file")

    @cached_property
    def family(self) -> WanFamily:
        return as_wan(family_of(ModelOptions.of_task(self)), type(self).__name__)

    @cached_property
    def clip_data(self) -> UnifiedData:
        return UnifiedData(self)

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        from dstrainer.models.wan.two_stream_transformer import TwoStreamWan

        if self.family.transformer.config["in_channels"] != self.family.vae.channels:
            raise UserError(
                f"{self.family.transformer} takes a condition on further channels. Give a text-to-video model."
            )
        model = load_diffusers(
            TwoStreamWan, self.family.transformer, context, may_lack=["auxiliary_"], quantize=self.base_quantization
        )
        if not context.shapes_only and "auxiliary_head.proj_out.weight" not in self.family.transformer.weights().shapes:
            model.start_auxiliary_stream(context)
        return {"transformer": self.adapted(self.family, model, context, model.auxiliary_input, model.auxiliary_head)}

    def validation_settings(self) -> list[str]:
        return [name for name, weight in vars(self.tasks).items() if weight]

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.clip_data.encoded(batch)
        seeds = batch["seed"]
        weights = vars(self.tasks)
        task = self.step.setting or self.step.random("task").choices(list(weights), list(weights.values()))[0]
        t = self.draw_times(self.family, seeds, self.device)

        # Only the supervised streams get noise. The other one is the condition.
        noises = {name: self._draw_noise(seeds, inputs, name) for name in _SUPERVISED[task]}
        noisy = {name: flow_matching.add_noise(inputs[name], noise, t) for name, noise in noises.items()}
        velocities = _velocities(
            networks,
            inputs | noisy,
            t,
            self.clip_data.prompts.with_dropout(inputs["prompt"], seeds, self.prompt_dropout),
        )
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

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        inputs = self.clip_data.encoded(batch)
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
            unconditional = velocity(x, t, self.clip_data.prompts.fixed(options.negative_prompt, 1))
            return flow_matching.apply_guidance(conditional, unconditional, options.guidance)

        noise = torch.cat([self._draw_noise(batch["seed"], inputs, name) for name in names])
        times = flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        latents = flow_matching.euler(guided_velocity, noise, times)
        return dict(zip(names, self.family.vae.decode(latents), strict=True))

    def identity(self) -> dict[str, Any]:
        identity = super().identity() | self.transformer_identity(self.family)
        for modality, prompt in self.clip_data.given_prompts.items():
            described = prompt if isinstance(prompt, str) else xxhash.xxh3_64_hexdigest(embedding_file_bytes(prompt))
            identity.setdefault("modality_prompts", {})[modality] = described
        return identity

    def save_config(self, name: str, network: nn.Module, folder: Path) -> None:
        """Also write the embeddings that were given, so that `dstrainer sample` needs none of the training data."""
        for modality, prompt in self.clip_data.chosen_prompts.items():
            if isinstance(prompt, Tensor):
                asset = modality_prompt_asset(modality)
                (folder / asset).parent.mkdir(exist_ok=True)
                (folder / asset).write_bytes(embedding_file_bytes(prompt))
                self._options["modality_prompts"][modality] = asset
        if not isinstance(self.data, str):
            for data_set in self._options["data"]:
                data_set["latents"] = None
        super().save_config(name, network, folder)


def _velocities(networks: Networks, inputs: dict[str, Tensor], t: Tensor, prompt: Tensor) -> dict[str, Tensor]:
    """Each stream's velocity, in fp32."""
    rgb, auxiliary = networks["transformer"](
        inputs["rgb"], inputs["auxiliary"], t, prompt, inputs["modality_prompt"], inputs["modality"]
    )
    return {"rgb": rgb.float(), "auxiliary": auxiliary.float()}
