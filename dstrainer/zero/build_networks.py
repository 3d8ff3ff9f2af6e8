"""Have a task build its networks, straight into shards under ZeRO-3."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import nn

from dstrainer.api.task import BuildContext, Task
from dstrainer.config import TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.distributed.launcher import Placement
from dstrainer.errors import UserError
from dstrainer.utils.seeding import seed_host_and_device
from dstrainer.zero.accelerator import device
from dstrainer.zero.config.read import Json
from dstrainer.zero.config.settings import ModelSize, Settings
from dstrainer.zero.gather_limits import largest_layer


def build_networks(task: Task, settings: Settings, world: HostGroup) -> dict[str, nn.Module]:
    """Call the task's `build_networks` with the context for the run's ZeRO stage. Call on all ranks."""
    is_zero3 = settings.stage == 3
    config = settings.engine_config()

    def sharded() -> AbstractContextManager[Any]:
        return deepspeed.zero.Init(config_dict_or_path=config) if is_zero3 else nullcontext()

    context = BuildContext(
        dtype=settings.dtype,
        device=device(),
        seed=settings.config.seed,
        sharded=sharded,
        gathered=lambda parameters: deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0),
        loading=nullcontext
        if is_zero3
        else partial(limit_concurrent_ranks, world, settings.config.ranks_loading_at_once),
    )
    seed_host_and_device(settings.config.seed, "build")
    with _transformers_zero3(config) if is_zero3 else nullcontext():
        return checked_networks(task, task.build_networks(context))


def checked_networks(task: Task, networks: object) -> dict[str, nn.Module]:
    """What the task returned as a dict, or a UserError unless it is modules under valid names."""
    if not isinstance(networks, Mapping) or not all(isinstance(network, nn.Module) for network in networks.values()):
        raise UserError(
            f'{type(task).__name__}.build_networks must return modules by name, such as {{"model": model}}.'
        )
    for name in networks:
        if not name.isidentifier() or hasattr(nn.ModuleDict(), name):
            raise UserError(f"{name!r} cannot name a network: use an identifier that is no attribute of nn.ModuleDict.")
    return dict(networks)


@contextmanager
def limit_concurrent_ranks(world: HostGroup, ranks_at_once: int) -> Iterator[None]:
    """Let only `ranks_at_once` ranks of a node into the block at a time. The block must have no collectives."""
    own_wave = Placement.from_environment().local_rank // ranks_at_once
    last_wave = max(world.all_gather(own_wave))
    for wave in range(last_wave + 1):
        with world.sharing_errors():
            if wave == own_wave:
                yield


@dataclass
class _HfDeepSpeedConfig:
    """What transformers asks of its DeepSpeed config object. Its own class for that needs accelerate."""

    config: Json

    def is_zero3(self) -> bool:
        return True


@contextmanager
def _transformers_zero3(config: Json) -> Iterator[None]:
    """Tell transformers that ZeRO-3 is on, so that `from_pretrained` loads straight into shards."""
    from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

    # transformers keeps only a weak reference.
    hf_config = _HfDeepSpeedConfig(config)
    set_hf_deepspeed_config(hf_config)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


def cast_and_place(root: nn.Module, dtype: torch.dtype) -> None:
    """Cast the floating-point parameters that are not sharded yet to `dtype`, and move the buffers to the device."""
    for parameter in root.parameters():
        is_sharded = hasattr(parameter, "ds_id")
        if not is_sharded:
            parameter_dtype = dtype if parameter.is_floating_point() else parameter.dtype
            parameter.data = parameter.data.to(parameter_dtype).contiguous()
    # DeepSpeed moves nothing of a model that is already sharded.
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # Buffers keep their precision, but batch_norm refuses statistics of another dtype than its weights'.
            follows_weights = name in ("running_mean", "running_var") and getattr(module, "affine", False)
            buffer_dtype = dtype if follows_weights else buffer.dtype
            if buffer.device != device() or buffer.dtype != buffer_dtype:
                setattr(module, name, buffer.to(device(), buffer_dtype))


def gather_adapted_experts_whole(root: nn.Module) -> None:
    """Have ZeRO-3 gather a LoRA on fused experts together with them, as one leaf module.

    peft reads the factors without calling their modules, and takes the experts' weight out of its module meanwhile.
    """
    deepspeed.utils.set_z3_leaf_modules(root, ["ParamWrapper"], raise_if_not_found=False)


def full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """The parameter's shape, also while ZeRO-3 holds it in shards."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def model_size(task: Task, networks: nn.Module, config: TrainConfig) -> ModelSize:
    """Measure what the config's "auto" sizes follow from."""
    classes = {*task.recomputed_classes(), *config.recomputed_classes}
    layer = largest_layer(networks, classes) if config.gradient_checkpointing else 0
    trained = [parameter for parameter in networks.parameters() if parameter.requires_grad]
    trained_count = sum(math.prod(full_shape(parameter)) for parameter in trained)
    return ModelSize(_hidden_size(networks), layer, trained_count)


def _hidden_size(networks: nn.Module) -> int:
    """The configured hidden size, or else the commonest input width, since diffusion models state none."""
    for network in networks.children():
        config = getattr(network, "config", None)
        size = getattr(config, "hidden_size", None)
        if isinstance(size, int):
            return size
    shapes = [full_shape(parameter) for parameter in networks.parameters()]
    widths = Counter(shape[1] for shape in shapes if len(shape) > 1)
    return widths.most_common(1)[0][0] if widths else 1
