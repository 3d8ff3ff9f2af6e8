"""Teach a student to make in a few steps what its teacher makes in many."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dstrainer.api.callback import Callback
from dstrainer.api.task import BuildContext, Loss
from dstrainer.errors import UserError, require
from dstrainer.models.families import family_of
from dstrainer.models.pretrained_files import Component
from dstrainer.models.sharded_loading import load_diffusers
from dstrainer.models.video.family import Conditioning
from dstrainer.models.video.options import ModelOptions
from dstrainer.models.wan.causal_transformer import AudioInput, CausalContext, Discriminator, DistilledWan
from dstrainer.models.wan.denoiser import WanDenoiser
from dstrainer.models.wan.family import WanFamily, as_wan
from dstrainer.tasks.distill.data import DistillData
from dstrainer.tasks.distill.dmd_losses import DmdLosses
from dstrainer.tasks.distill.dubbing import Dubbing
from dstrainer.tasks.distill.options import Causal, LipSync
from dstrainer.tasks.distill.reward import RewardMean, reward_weights, score_clips
from dstrainer.tasks.distill.rollout import Conditions, roll_out
from dstrainer.tasks.distill.speech import sound_of
from dstrainer.tasks.video import flow_matching
from dstrainer.tasks.video.clip_task import ClipTask
from dstrainer.tasks.video.options import Request
from dstrainer.tasks.video.task import Batch, Networks
from dstrainer.tasks.video.transformer_options import TransformerOptions, check_transformer_options
from dstrainer.utils.seeding import seed_host_and_device

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Distill(TransformerOptions, ClipTask):
    """Few-step distillation of Wan, after DMD2, Self-Forcing and LipForcing. `data` may be a .txt file of prompts.

    Args:
        stage: `diffusion` trains the student alone on real clips, with a noise level for each chunk; `dmd` distils.
        teacher: The folder, file or hub name of the teacher's transformer; by default the model's.
        student: The one that starts the student; by default the teacher's.
        critic: The one that starts the critic, which may be smaller; by default the teacher's.
        conditioning: What all networks are given beside the prompt: a first frame, or a control video.
        control_column: For `control`, the manifest's column of control videos; by default `control` or `depth`.
        causal: The causal mode.
        lip_sync: Audio-driven lip sync.
        student_times: The times of the student's steps.
        validation_steps: Validate with each of these numbers of steps, such as `[2, 4]`; by default with all.
        student_every: Train the student at every so-manyth step, and the critic at the others.
        critic_always: Train the critic at the student's steps too.
        guidance: The scale of the teacher's classifier-free guidance.
        guidance_times: The range of times at which it applies.
        negative_prompt: What it steers away from.
        gan_weight: The weight of a GAN loss on the teacher's features; 0 is none, and DMD2's is 0.03.
    """

    num_frames: int = 81
    height: int = 480
    width: int = 832
    stage: Literal["diffusion", "dmd"] = "dmd"
    teacher: str | None = None
    student: str | None = None
    critic: str | None = None
    conditioning: Literal["text", "first_frame", "control"] = "text"
    control_column: str | None = None
    causal: Causal = field(default_factory=Causal)
    lip_sync: LipSync = field(default_factory=LipSync)
    student_times: list[float] = field(default_factory=lambda: [0.999, 0.937, 0.833, 0.624])
    validation_steps: list[int] = field(default_factory=list)
    student_every: int = 5
    critic_always: bool = False
    guidance: float = 5.0
    guidance_times: tuple[float, float] = (0.0, 1.0)
    negative_prompt: str = ""
    gan_weight: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_transformer_options(self)
        self.lip_sync.check()
        if self.lip_sync.enabled:
            require(self.conditioning == "text", "task.conditioning", self.conditioning, "text with lip sync")
        if self.expert:
            raise UserError(
                "Distill's student takes every step from noise to video, and an expert knows only some of them. "
                "Leave out --task.expert, and give a model with one transformer."
            )
        if self.time_range and self.stage == "dmd":
            raise UserError(
                "--task.time_range applies only to --task.stage diffusion. Distribution matching needs all times."
            )
        self.require_positive("causal.chunk student_every")
        self.require_within(0, math.inf, "causal.window causal.sink guidance gan_weight")
        self.require_within(0, 1, "guidance_times")
        times = self.student_times
        is_falling = times and times == sorted(set(times), reverse=True) and times[0] <= 1 and times[-1] > 0
        require(is_falling, "task.student_times", times, "falling, from at most 1 to above 0")
        counts = [*self.validation_steps, self.samples.steps or 1]
        counts_fit = all(0 < count <= len(times) for count in counts)
        require(counts_fit, "task.validation_steps and samples.steps", counts, f"1 to {len(times)}")
        window = self.causal.window
        is_too_short = 0 < window < self.causal.chunk + self.causal.sink
        require(not is_too_short, "task.causal.window", window, "at least chunk + sink")
        require(self.student_every > 1 or self.critic_always, "task.student_every", 1, "above 1 without critic_always")
        self._reward_mean = RewardMean()
        self._dubbed_fps: float | None = None

    @cached_property
    def family(self) -> WanFamily:
        return as_wan(family_of(ModelOptions.of_task(self)), type(self).__name__)

    @cached_property
    def clip_data(self) -> DistillData:
        return DistillData(self)

    @cached_property
    def denoiser(self) -> WanDenoiser:
        """It encodes the conditioning. The networks have a forward pass of their own."""
        return self.family.denoiser(Conditioning(self.conditioning))

    @property
    def needs_clips(self) -> bool:
        """Whether prompts alone are not enough to train on."""
        is_conditioned = self.lip_sync.enabled or self.conditioning != "text"
        return is_conditioned or self.stage == "diffusion" or self.gan_weight > 0

    def _source(self, name: str) -> Component:
        """The transformer that the network of this name starts from."""
        for option in (name, "teacher"):
            if location := getattr(self, option):
                return self.family.other_transformer(location, f"--task.{option}")
        return self.family.transformer

    def build(self, context: BuildContext, *, only_to_sample: bool) -> dict[str, nn.Module]:
        is_distilling = self.stage == "dmd" and not only_to_sample
        names = ["student", "critic", "teacher"] if is_distilling else ["student"]
        for name in names:
            self._check_source(name)
        networks = {name: self._load(name, context) for name in names}
        if is_distilling and self.gan_weight:
            seed_host_and_device(context.seed, "discriminator")
            networks["discriminator"] = Discriminator(networks["teacher"].proj_out.in_features)
        return networks

    def _check_source(self, name: str) -> None:
        """Refuse a transformer that cannot take what the task gives it."""
        source = self._source(name)
        stored = source.config.get("in_channels")
        inputs = self.clip_data.input_channels
        if stored not in (self.family.vae.channels, inputs):
            raise UserError(
                f"{source} takes {stored} channels, and the task gives {inputs}. Check --task.conditioning and "
                "--task.lip_sync.enabled."
            )
        if name == "teacher" and stored != inputs and self.conditioning != "text":
            raise UserError(
                f"{source} has no input for --task.conditioning {self.conditioning}, so it cannot teach it. Give a "
                "--task.teacher that has been trained with it, by VideoFlow or --task.stage diffusion."
            )
        if source.config.get("text_dim") != self.family.text_width:
            raise UserError(f"{source} needs another text encoder than --task.model has. Give one that shares it.")
        if source.config.get("pos_embed_seq_len"):
            raise UserError(f"{source} needs a last frame, which Distill does not give. Give another model.")
        if source.config.get("image_dim"):
            if source.config["image_dim"] != self.family.transformer.config.get("image_dim"):
                raise UserError(f"{source} needs CLIP's features. Give its image-to-video pipeline as --task.model.")
            require(self.text_length == 512, "task.text_length", self.text_length, "512 with CLIP")

    def _load(self, name: str, context: BuildContext) -> Any:
        source = self._source(name)
        inputs = self.clip_data.input_channels
        changes = {"in_channels": inputs, "out_channels": self.family.vae.channels}
        quantize = self.quantize if name == "teacher" else self.base_quantization
        model = load_diffusers(
            DistilledWan, source, context, changes=changes, widened=["patch_embedding.weight"], quantize=quantize
        )
        trained_in_full = [model.patch_embedding] if source.config["in_channels"] < inputs else []
        if self.lip_sync.enabled:
            trained_in_full = [model.patch_embedding, self._add_audio(model, source, context, name)]
        if name == "teacher":
            return model.requires_grad_(False)
        return self.adapted(self.family, model, context, *trained_in_full)

    def _add_audio(self, model: Any, source: Component, context: BuildContext, name: str) -> nn.Module:
        """Give the model its audio input, with the source's weights if it has any."""
        seed_host_and_device(context.seed, "audio")
        model.audio = AudioInput(
            self.clip_data.audio_features, model.proj_out.in_features, max(1, len(model.blocks) // 2)
        )
        if context.shapes_only:
            return model.audio
        weights = source.weights()
        audio_state = model.audio.state_dict(prefix="audio.")
        if audio_state.keys() & weights.shapes.keys():
            if any(weights.shapes.get(key) != tensor.shape for key, tensor in audio_state.items()):
                raise UserError(f"{source} was trained with another --task.lip_sync.encoder or features. Give those.")
            model.load_state_dict({key: weights.read(key) for key in audio_state}, strict=False)
        elif name == "teacher":
            logger.warning(
                "%s has never heard sound, so it teaches no lip sync. Train one with --task.stage diffusion.", source
            )
        return model.audio

    def turns(self, step: int) -> Sequence[Sequence[str]] | None:
        if self.stage == "diffusion":
            return None
        critic_turn = ["critic", "discriminator"] if self.gan_weight else ["critic"]
        if step % self.student_every:
            return [critic_turn]
        if self.critic_always:
            return [["student"], critic_turn]
        return [["student"]]

    def validation_settings(self) -> list[str]:
        return [] if self.stage == "diffusion" else [f"{count}_steps" for count in self.validation_steps]

    def batch_loss(self, networks: Networks, batch: Batch) -> Loss:
        inputs = self.clip_data.encoded(batch)
        seeds = batch["seed"]
        conditions = self.clip_data.conditions(inputs)
        if self.stage == "diffusion":
            return Loss(self._diffusion_loss(networks["student"], conditions, inputs["latents"], seeds).sum())

        real = inputs.get("latents")
        role = "critic" if "critic" in self.step.trains else "student"
        with torch.set_grad_enabled("student" in self.step.trains):
            x = self._roll_out(networks, conditions, real, seeds, self._rollout_times(role))
        dmd = DmdLosses.draw(networks, conditions, x, seeds, self.shift, role)
        if role == "critic":
            return self._critic_loss(dmd, x, inputs)
        return self._student_loss(dmd, x, real, batch)

    def _critic_loss(self, dmd: DmdLosses, x: Tensor, inputs: dict[str, Tensor]) -> Loss:
        losses = {"critic": dmd.critic_loss(x)}
        if self.gan_weight:
            losses["discriminator"] = dmd.discriminator_loss(x, inputs["latents"])
        total = sum(losses.values(), x.new_zeros(())).sum()
        return Loss(total, {f"{name}_loss": loss.sum() for name, loss in losses.items()})

    def _student_loss(self, dmd: DmdLosses, x: Tensor, real: Tensor | None, batch: Batch) -> Loss:
        unconditional = self.clip_data.unprompted(dmd.conditions, self.negative_prompt)
        matching = dmd.distribution_matching(x, unconditional, self.guidance, self.guidance_times)
        metrics = {"dmd_loss": matching.sum()}
        if not self.step.training:
            losses = matching if real is None else flow_matching.sample_mse(x, real)
            return Loss(losses.sum(), metrics)
        if self.lip_sync.scorer and self.decodes_in_loss:
            scores = self._scores(self.lip_sync.scorer, x, batch)
            weights = reward_weights(scores, self._reward_mean, self.lip_sync)
            metrics |= {"reward": scores.sum(), "reward_weight": weights.sum()}
            matching = matching * weights
        total = matching.sum()
        if self.gan_weight:
            metrics["gan_loss"] = dmd.generator_loss(x).sum()
            total = total + self.gan_weight * metrics["gan_loss"]
        return Loss(total, metrics)

    def _diffusion_loss(self, student: nn.Module, conditions: Conditions, x: Tensor, seeds: list[int]) -> Tensor:
        """Each sample's flow-matching loss, with a time for each chunk."""
        chunks = self.causal.chunks(0, x.shape[2])
        frame_times = []
        for chunk in chunks:
            chunk_times = self.draw_times(self.family, seeds, self.device, f"time from frame {chunk.start}")
            frame_times += [chunk_times] * len(chunk)
        t = torch.stack(frame_times, 1) if len(chunks) > 1 else frame_times[0]
        conditions = replace(
            conditions, prompt=self.clip_data.prompts.with_dropout(conditions.prompt, seeds, self.prompt_dropout)
        )
        if conditions.audio is not None:
            # A sample that loses its prompt loses its sound too.
            is_kept = ~torch.tensor(self.clip_data.prompts.dropped(seeds, self.prompt_dropout), device=x.device)
            conditions.audio = conditions.audio * is_kept[:, None, None]
        noise = flow_matching.draw_noise(seeds, x.shape[1:], self.device)
        velocity = conditions.call(student, flow_matching.add_noise(x, noise, t), t, CausalContext(self.causal))
        # A frame that is given has nothing to predict.
        first = conditions.given_frames
        return flow_matching.sample_mse(velocity[:, :, first:], (noise - x)[:, :, first:])

    def _rollout_times(self, role: str) -> list[float]:
        """The times of this step's rollout. Training exits after a random number of them, the same on all ranks."""
        if self.step.training:
            count = self.step.random(f"exit for the {role}").randint(1, len(self.student_times))
            return self.student_times[:count]
        if self.step.setting:
            return self._spaced_times(int(self.step.setting.partition("_")[0]))
        return self._spaced_times(None)

    def _spaced_times(self, count: int | None) -> list[float]:
        """`count` of the student's times, evenly spaced; by default all."""
        total = len(self.student_times)
        count = count or total
        return [self.student_times[step * total // count] for step in range(count)]

    def _roll_out(
        self, networks: Networks, conditions: Conditions, real: Tensor | None, seeds: list[int], times: list[float]
    ) -> Tensor:
        shape = self.family.vae.latent_shape(*self.clip_data.sampler.shape) if real is None else real.shape[1:]
        return roll_out(networks["student"], conditions, seeds, shape, times, self.causal)

    @torch.no_grad()
    def _scores(self, scorer: str, x: Tensor, batch: Batch) -> Tensor:
        pixels = self.family.vae.decode(x)
        if "cut" not in batch:
            # `dstrainer plan` has no clips, and counts only the decoding.
            return x.new_zeros(len(x))
        return score_clips(scorer, pixels, [sound_of(clip).to(x.device) for clip in batch["cut"]])

    @property
    def decodes_in_loss(self) -> bool:
        """Whether there is a reward."""
        return self.stage == "dmd" and self.lip_sync.enabled and bool(self.lip_sync.scorer)

    def callbacks(self) -> list[Callback]:
        if not self.decodes_in_loss:
            return super().callbacks()
        # Each run has its own.
        self._reward_mean = RewardMean()
        return [self._reward_mean, *super().callbacks()]

    @property
    def playing_fps(self) -> float:
        """A dubbed video keeps its rate, and so stays in step with the sound."""
        return self._dubbed_fps or self.clips.fps

    def requested(self, request: Request) -> dict[str, Any]:
        sample = super().requested(request)
        if "footage" in sample:
            fps = self._dubbed_fps = sample["footage"].fps
            if self.clips.frames == "rate" and not math.isclose(fps, self.clips.fps, rel_tol=0.05):
                logger.warning("--video has %g frames a second, and the student learned %g.", fps, self.clips.fps)
        return sample

    def generate(self, networks: Networks, batch: Batch) -> dict[str, Tensor]:
        inputs = self.clip_data.encoded(batch)
        seeds = batch["seed"]
        times = self._spaced_times(self.samples.steps)
        if "footage" in batch:
            footage = batch["footage"][0]
            dubbing = Dubbing(self.clip_data, networks["student"], times, footage, inputs["prompt"], seeds[0])
            return {"video": dubbing.run()}
        x = self._roll_out(networks, self.clip_data.conditions(inputs), inputs.get("latents"), seeds, times)
        return {"video": self.family.vae.decode(x)[0]}

    def identity(self) -> dict[str, Any]:
        names = ["student", "teacher"]
        if self.critic and self.stage == "dmd":
            names.append("critic")
        models = {name: self._source(name).digest for name in names}
        identity = super().identity() | self.transformer_identity(self.family) | {"model": models}
        if self.lip_sync.mask_image:
            identity["mask"] = self.clip_data.mouth.key
        return identity
