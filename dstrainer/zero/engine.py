"""A DeepSpeed engine that shards and communicates, seen as fragments that we update."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import deepspeed
import torch
from torch import nn

from dstrainer.api.task import Loss, Task
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import UserError
from dstrainer.tensors.fragment import Fragment
from dstrainer.tensors.info import TensorInfo
from dstrainer.tensors.keys import split_key
from dstrainer.update.lr_schedules import Rates
from dstrainer.update.network_optimizers import NetworkOptimizers
from dstrainer.update.param_groups import GroupSettings
from dstrainer.utils.devices import to_device
from dstrainer.zero import accelerator
from dstrainer.zero.activation_checkpointing import enable_recomputation
from dstrainer.zero.block_compile import compile_blocks, make_compiler
from dstrainer.zero.build_networks import build_networks, cast_and_place, full_shape, model_size
from dstrainer.zero.config.resolve import Settings
from dstrainer.zero.config.validate import refuse_gpu_keys
from dstrainer.zero.eval_mode import in_eval_mode
from dstrainer.zero.partitions import STAGES, Share
from dstrainer.zero.patches import grad_norm, lean_offload
from dstrainer.zero.patches.call_order import CallOrderCheck
from dstrainer.zero.patches.leaf_modules import LeafReduction
from dstrainer.zero.patches.reduction_order import OrderedReduction
from dstrainer.zero.patches.start_up import start_engine
from dstrainer.zero.pinning import PinnedMemory
from dstrainer.zero.task_module import TaskModule

T = TypeVar("T")

_LOSS_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# Checking a whole embedding at once would take several times its size on the device.
_CHECK_WINDOW = 1 << 22


@dataclass(frozen=True)
class Update:
    applied: bool
    # Before clipping; not finite when the update was skipped.
    grad_norm: float
    # For each network that was updated, the norm by which it was clipped.
    norms: Mapping[str, float] = field(default_factory=dict)


class _Relay(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees: one group, no state. It hands on the tensors that it is asked to step."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.overflow = False
        # DeepSpeed takes one step while it starts at stage 0, which must change nothing.
        self.on_step: Callable[[list[torch.Tensor]], None] = lambda masters: None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        with torch.no_grad():
            self.on_step([master for group in self.param_groups for master in group["params"]])


class Engine:
    def __init__(
        self, task: Task, settings: Settings, world: HostGroup, on_built: Callable[[Mapping[str, nn.Module]], None]
    ) -> None:
        self._settings, self._world = settings, world
        self.device = accelerator.device()
        if self.device.type == "cpu":
            refuse_gpu_keys(settings.deepspeed, settings.config.deepspeed)
        if lean_offload.returns_memory(settings):
            lean_offload.return_freed_memory()
        self.networks = build_networks(task, settings, world)
        on_built(self.networks)
        self._module = TaskModule(task, self.networks)
        self._parameters = self._module.keyed_parameters()
        groups = self._apply_groups()
        self.trained_networks = [
            name for name, network in self.networks.items() if any(p.requires_grad for p in network.parameters())
        ]
        if strangers := settings.config.networks.keys() - set(self.trained_networks):
            raise UserError(
                f"--networks.{min(strangers)}: the trained networks are {', '.join(self.trained_networks)}."
            )
        for name, network in self.networks.items():
            network.train(name in self.trained_networks)
        cast_and_place(self._module, settings.dtype)
        compiler = make_compiler(settings.config.compile_backend) if settings.config.compile else None
        if compiler:
            compile_blocks(self.networks.values(), compiler)
        self.recomputed_networks = enable_recomputation(task, self.networks, settings.config, compiler=compiler)
        size = model_size(task, self._module.networks, settings.config)
        settings.fit_to_model(size, world.size, self._free_device_bytes())
        self._relay = _Relay([parameter for parameter, _ in self._parameters.values() if parameter.requires_grad])
        self._pinned = PinnedMemory()
        self._engine = start_engine(self._module, self._relay, settings, world, self._pinned)
        self._stage = STAGES[settings.stage](self._engine.optimizer, world.rank)
        self._shares: dict[torch.Tensor, list[tuple[Fragment, Share]]] = defaultdict(list)
        self.trained, self.frozen = self._find_fragments(world)
        shapes = {key: full_shape(p) for key, (p, _) in self._parameters.items() if p.requires_grad}
        owners = {key: split_key(key)[0] for key in shapes}
        self.optimizer = NetworkOptimizers(
            settings.config, self.trained, shapes, owners, groups, offloaded=settings.offloads("optimizer")
        )
        self._take_over_update()
        self._reduction = self._take_over_reduction()
        self._call_order: CallOrderCheck | None = None
        if settings.stage == 3 and world.size > 1:
            self._call_order = CallOrderCheck(self._stage.wrapper, self._module)

    def _free_device_bytes(self) -> int | None:
        """The least of any rank, since all must gather alike."""
        if self.device.type == "cpu":
            return None
        return min(self._world.all_gather(accelerator.free_device_bytes()))

    def _apply_groups(self) -> dict[str, GroupSettings]:
        groups = self._module.group_settings(self._settings.config.optimizer.groups)
        for key, (parameter, _) in self._parameters.items():
            if groups[key].frozen:
                parameter.requires_grad_(False)
        if not any(parameter.requires_grad for parameter, _ in self._parameters.values()):
            raise UserError(
                "Nothing is left to train: every parameter is frozen, by the task or by --optimizer.groups."
            )
        return groups

    def _find_fragments(self, world: HostGroup) -> tuple[list[Fragment], list[Fragment]]:
        keys = {parameter: key for key, (parameter, _) in self._parameters.items()}
        # Ranks take turns at the parameters that all of them hold whole.
        is_mine = {key: number % world.size == world.rank for number, key in enumerate(self._parameters)}
        stage, trained, frozen = self._settings.stage, [], []
        for share in self._stage.shares():
            if share.length:
                key = keys[share.parameter]
                fragment = Fragment(key, share.offset, share.of(share.masters), share.of(share.weights))
                fragment.primary = stage > 0 or is_mine[key]
                self._check_fragment(fragment, share.parameter)
                self._shares[share.masters].append((fragment, share))
                trained.append(fragment)
        for parameter, key in keys.items():
            offset, local = self._stage.local_range(parameter)
            if not parameter.requires_grad and local.numel():
                frozen.append(Fragment(key, offset, local, local, primary=stage == 3 or is_mine[key]))
        return trained, frozen

    def _check_fragment(self, fragment: Fragment, parameter: nn.Parameter) -> None:
        """A wrong map of DeepSpeed's buffers would corrupt every checkpoint in silence."""
        offset, local = self._stage.local_range(parameter)
        weight = local[fragment.offset - offset : fragment.stop - offset]
        is_finite = True
        is_equal = weight.data_ptr() == fragment.weight.data_ptr()
        for part, master in zip(weight.split(_CHECK_WINDOW), fragment.master.split(_CHECK_WINDOW), strict=True):
            is_finite = is_finite and bool(part.isfinite().all())
            is_equal = is_equal and torch.equal(master.to(part.dtype).to(part.device), part)
        if not is_finite:
            raise UserError(
                f"The initial weights of {fragment.key} are not finite in {self._settings.config.precision}."
            )
        if not is_equal:
            raise RuntimeError(
                f"DeepSpeed {deepspeed.__version__} does not keep {fragment.key} where dstrainer expects."
            )

    def _take_over_update(self) -> None:
        self._scaled_norm: Any = None
        self._steps_done = 0
        # The parameters of the turn that is being applied, and their networks' norms once these are known.
        self._active: set[str] = set()
        self._norms: dict[str, float] = {}
        self._loss_scale_in_use = 1.0
        self._relay.on_step = self._update_masters
        self._lean: lean_offload.LeanOffload | None = None
        if self._settings.is_lean:
            self._lean = lean_offload.LeanOffload(
                self._stage, self._settings, self._world, self._pinned, self._update_lean
            )
        elif self._settings.offloads("optimizer"):
            grad_norm.take_over(self._stage.wrapper, self._settings.stage, self._world)
        if self._stage.wrapper is not self._relay:
            # The norm is its last argument in every stage. The optimizer unscales and clips as it updates.
            self._stage.wrapper.unscale_and_clip_grads = lambda *arguments: setattr(self, "_scaled_norm", arguments[-1])
            # A run of skipped steps is the trainer's to end, with a message.
            self._stage.loss_scaler.raise_error_at_min_scale = False

    def _take_over_reduction(self) -> OrderedReduction | LeafReduction | None:
        wrapper, stage = self._stage.wrapper, self._settings.stage
        if stage == 3 and wrapper.leaf_parameters:
            return LeafReduction(wrapper)
        # Stage 0 has a fixed order, and a lone lean rank reduces nothing.
        if stage in (1, 2) and not (self._lean and self._world.size == 1):
            return OrderedReduction(wrapper, {each: key for key, (each, _) in self._parameters.items()}, self._world)
        return None

    def _update_lean(self, masters: list[torch.Tensor], scaled_norm: float) -> None:
        self._scaled_norm = scaled_norm
        self._update_masters(masters)

    def _update_masters(self, masters: list[torch.Tensor]) -> None:
        gradients = {master: master.grad for master in masters if master.grad is not None}
        if self._stage.wrapper is self._relay:
            # At stage 0 in fp32 DeepSpeed neither measures nor checks the gradient.
            self._scaled_norm = torch.nn.utils.get_total_norm(gradients.values())
            self._relay.overflow = not self._scaled_norm.isfinite()
            if self._relay.overflow:
                return
        self._norms = self._norms or self._measure_norms()
        scales = {
            network: self.optimizer.clip_factor(network, norm, self._steps_done) / self._loss_scale_in_use
            for network, norm in self._norms.items()
        }
        self.optimizer.update(self._active_gradients(gradients), scales, write_weights=self._settings.is_lean)

    def _active_gradients(self, masters: Iterable[torch.Tensor]) -> Iterator[tuple[Fragment, torch.Tensor]]:
        for master in masters:
            for fragment, share in self._shares[master]:
                if fragment.key in self._active and (gradient := self._stage.gradient(share)) is not None:
                    yield fragment, gradient

    def _measure_norms(self) -> dict[str, float]:
        networks = dict.fromkeys(network for key, network in self.optimizer.owners.items() if key in self._active)
        sets = self.optimizer.clipped_together(networks)
        if len(sets) == 1:
            # The other networks' gradients are zero, so DeepSpeed has measured this already.
            return dict.fromkeys(networks, float(self._scaled_norm) / self._loss_scale_in_use)
        of_ranks = self._world.all_gather(self.optimizer.squared_norms(self._active_gradients(list(self._shares))))
        return {
            network: math.fsum(of_rank.get(each, 0.0) for of_rank in of_ranks for each in together) ** 0.5
            / self._loss_scale_in_use
            for together in sets
            for network in together
        }

    def _keys_trained_by(self, turn: Sequence[str]) -> set[str]:
        return {
            key
            for key in self.optimizer.owners
            if any(split_key(each)[0] in turn for each in (key, *self._parameters[key][1]))
        }

    @contextmanager
    def training_only(self, turn: Sequence[str]) -> Iterator[None]:
        """A block in which the other networks are as frozen ones are: in eval mode, and without gradients."""
        resting = [self._parameters[key][0] for key in self.optimizer.owners.keys() - self._keys_trained_by(turn)]
        in_use = {module for name in turn for module in self.networks[name].modules()}
        idle = [self.networks[name] for name in self.trained_networks if name not in turn]
        with in_eval_mode(idle, except_for=in_use):
            for parameter in resting:
                parameter.requires_grad_(False)
            try:
                yield
            finally:
                for parameter in resting:
                    parameter.requires_grad_(True)

    def forward(self, batch: Any) -> Loss:
        total = self._engine(to_device(batch, self.device))
        self._end_forward()
        return Loss(total, self._module.last_metrics)

    def call(self, function: Callable[[Mapping[str, nn.Module]], T]) -> T:
        results: list[T] = []
        self._engine(None, lambda networks: results.append(function(networks)))
        self._end_forward()
        return results[0]

    def _end_forward(self) -> None:
        if self._call_order:
            self._call_order.end_forward()

    def backward(self, loss: torch.Tensor) -> None:
        """Add to the gradient, which is averaged over ranks."""
        # At stage 0 DeepSpeed leaves the scaling to its caller.
        scale = self.loss_scale if self._settings.stage == 0 else 1.0
        if self._reduction:
            self._reduction.begin_backward(loss, is_last=self._engine.is_gradient_accumulation_boundary())
        self._engine.backward(loss * scale, scale_wrt_gas=False)
        if self._lean:
            self._lean.end_backward()
        if not self._engine.is_gradient_accumulation_boundary():
            self._engine.step()

    def update(self, turn: Sequence[str], rates: Rates, steps_done: int) -> Update:
        """Apply the gradient of a full round of micro-batches to those networks, unless it is not finite."""
        self.optimizer.set_rates(rates)
        self._relay.param_groups[0]["lr"] = rates.lr
        # Read first: DeepSpeed may raise the scale before it unscales this gradient.
        self._loss_scale_in_use, self._steps_done = self.loss_scale, steps_done
        self._active, self._norms = self._keys_trained_by(turn), {}
        self._engine.step()
        if not self._engine.was_step_applied():
            return Update(False, math.inf)
        for key in self._active:
            self.optimizer.steps[key] += 1
        return Update(True, float(self._scaled_norm) / self._loss_scale_in_use, self._norms)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with in_eval_mode(self.networks.values()), torch.no_grad():
            yield

    def publish_weights(self) -> None:
        """Call on all ranks after writing to the fragments' weights."""
        self._stage.publish_weights()

    def refresh_weights(self) -> None:
        """Call on all ranks after writing to the fragments' masters."""
        for fragment in self.trained:
            if not fragment.weight_is_master:
                fragment.weight.copy_(fragment.master)
        self.publish_weights()

    def buffers(self) -> dict[str, torch.Tensor]:
        return {key: buffer for key, (buffer, _) in self._module.keyed_buffers().items()}

    def describe_tensors(self) -> dict[str, TensorInfo]:
        """Every parameter and buffer, whether or not this rank holds any of it."""
        tensors = {}
        for key, (parameter, aliases) in self._parameters.items():
            if parameter.requires_grad:
                encoding, steps = self.optimizer.encodings[key], self.optimizer.steps[key]
                tensors[key] = TensorInfo(full_shape(parameter), torch.float32, "trained", aliases, encoding, steps)
            else:
                dtype = self._stage.local_range(parameter)[1].dtype
                tensors[key] = TensorInfo(full_shape(parameter), dtype, "frozen", aliases)
        for key, (buffer, aliases) in self._module.keyed_buffers().items():
            tensors[key] = TensorInfo(tuple(buffer.shape), buffer.dtype, "buffer", aliases)
        return tensors

    @property
    def loss_scale(self) -> float:
        return float(getattr(self._stage.loss_scaler, "cur_scale", 1.0))

    @property
    def can_lower_loss_scale(self) -> bool:
        fp16 = self._settings.deepspeed["fp16"]
        return self._has_dynamic_loss_scale and self.loss_scale > float(fp16.get("min_loss_scale", 1))

    @property
    def _has_dynamic_loss_scale(self) -> bool:
        fp16 = self._settings.deepspeed["fp16"]
        return bool(fp16["enabled"]) and not float(fp16.get("loss_scale", 0))

    def loss_scaler_state(self) -> dict[str, float]:
        names = _LOSS_SCALER_STATE if self._has_dynamic_loss_scale else ()
        return {name: getattr(self._stage.loss_scaler, name) for name in names}

    def load_loss_scaler_state(self, state: Mapping[str, float]) -> None:
        # A run without a dynamic scale has nothing to hand on.
        if self._has_dynamic_loss_scale and state.keys() >= set(_LOSS_SCALER_STATE):
            for name in _LOSS_SCALER_STATE:
                setattr(self._stage.loss_scaler, name, state[name])

    def close(self) -> None:
        if self._call_order:
            self._call_order.close()
        self._engine.destroy()
        self._pinned.release()
