"""Flow matching on any family of models."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from dstrainer.api.task import BuildContext, Loss
from dstrainer.errors import UserError
from dstrainer.models.video.family import Conditioning, ConditioningKind, Denoiser
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.clip_task import ClipTask
from dstrainer.tasks.video.flow_data import FlowData
from dstrainer.tasks.video.task import Batch, Networks
from dstrainer.tasks.video.transformer_options import TransformerOptions, check_transformer_options
from dstrainer.tensors.unsaved import mark_unsaved

_SAMPLING_STEPS = 30
_OTHER_EXPERT = "other_expert"


@dataclass(kw_only=True)
class VideoFlow(TransformerOptions, ClipTask):
    """Fine-tune Wan, Cosmos-Predict2 or Qwen-Image by flow matching.

    Args:
        conditioning: What the model is given beside the prompt. New input channels start at zero.
        leading_frames: For `leading_frames`, how many.
        control_column: For `control`, the manifest's column of control videos; by default `control` or `depth`.
        other_expert: For the samples of Wan 2.2 A14B, take the expert that is not trained from this folder or file.
    """

    num_frames: int = 49
    height: int = 480
    width: int = 832
    conditioning: ConditioningKind = "text"
    leading_frames: int = 5
    control_column: str | None = None
    other_expert: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transformer_options(self)
        if self.conditioning == "leading_frames":
            self.require_within(1, self.num_frames - 1, "leading_frames")
        if self.other_expert and not self.expert:
            raise UserError("--task.other_expert is for Wan 2.2 A14B. Add --task.expert, or leave it out.")

    @cached_property
    def clip_data(self) -> FlowData:
        return FlowData(self)

    @cached_property
    def denoiser(self) -> Denoiser:
        return self.family.denoiser(Conditioning(self.conditioning, self.leading_frames))

    @cached_property
    def _other_expert(self) -> Denoiser | None:
        return self.family.other_expert(Conditioning(self.conditioning, self.leading_frames))

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        # A wrong range is refused before the weights are read.
        self.trained_times(self.family)
        model, trained_in_full = self.denoiser.load(context, self.base_quantization)
        networks = {"transformer": self.adapted(self.family, model, context, *trained_in_full)}
        if (only_to_sample or self._makes_samples) and self._other_expert:
            other, _ = self._other_expert.load(context, self.quantize)
            mark_unsaved(other)
            networks[_OTHER_EXPERT] = other.requires_grad_(False)
        return networks

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.clip_data.encoded(batch)
        seeds = batch["seed"]
        x = inputs["latents"]
        t = self.draw_times(self.family, seeds, self.device)
        noise = flow_matching.draw_noise(seeds, x.shape[1:], self.device)
        x_t = flow_matching.add_noise(x, noise, t)
        velocity = self.denoiser.velocity(
            networks["transformer"],
            inputs,
            x_t,
            t,
            self.clip_data.prompts.with_dropout(inputs["prompt"], seeds, self.prompt_dropout),
        )
        # A frame that is given has nothing to predict.
        first = self.denoiser.given_frames(x.shape[2])
        mask = inputs["loss_mask"][:, :, first:] if "loss_mask" in inputs else None
        losses = flow_matching.sample_mse(velocity[:, :, first:], (noise - x)[:, :, first:], mask)
        return Loss(losses.sum(), {"t": t.sum()})

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        inputs = self.clip_data.encoded(batch)
        options = self.samples

        def velocity(x: Tensor, t: Tensor) -> Tensor:
            denoiser, transformer = self._expert_at(t, networks)
            conditional = denoiser.velocity(transformer, inputs, x, t, inputs["prompt"])
            if options.guidance == 1:
                return conditional
            negative_prompt = self.clip_data.prompts.fixed(options.negative_prompt, 1)
            unconditional = denoiser.velocity(transformer, inputs, x, t, negative_prompt)
            return flow_matching.apply_guidance(conditional, unconditional, options.guidance)

        noise = flow_matching.draw_noise(batch["seed"], inputs["latents"].shape[1:], self.device)
        times = flow_matching.schedule(options.steps or _SAMPLING_STEPS, self.shift)
        latents = flow_matching.euler(velocity, noise, times)
        given = self.denoiser.given_frames(latents.shape[2])
        latents[:, :, :given] = inputs["latents"][:, :, :given]
        return {"video": self.family.vae.decode(latents)[0]}

    def _expert_at(self, t: Tensor, networks: Networks) -> tuple[Denoiser, nn.Module]:
        """The model for a step of sampling. All ranks have the same times, and so call the same one."""
        if self._other_expert and self.family.time_range:
            low, high = self.family.time_range
            # The boundary belongs to the noisier expert.
            is_own = t[0] >= low and (t[0] < high or high == 1)
            if not is_own:
                return self._other_expert, networks[_OTHER_EXPERT]
        return self.denoiser, networks["transformer"]

    def identity(self) -> dict[str, Any]:
        return super().identity() | self.transformer_identity(self.family)
