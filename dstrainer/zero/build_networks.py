"""Have a task build its networks, straight into shards under ZeRO-3."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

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
from dstrainer.zero.config.resolve import ModelSize, Settings
from dstrainer.zero.gather_limits import largest_layer


def build_networks(task: Task, settings: Settings, world: HostGroup) -> dict[str, nn.Module]:
    sharding, config = settings.stage == 3, settings.engine_config()
    context = BuildContext(
        dtype=settings.dtype,
        device=device(),
        seed=settings.config.seed,
        sharded=lambda: deepspeed.zero.Init(config_dict_or_path=config) if sharding else nullcontext(),
        gathered=lambda parameters: deepspeed.zero.GatheredParameters(list(parameters), modifier_rank=0),
        loading=nullcontext if sharding else partial(in_waves, world, settings.config.ranks_loading_at_once),
    )
    seed_host_and_device(settings.config.seed, "build")
    with _transformers_shards(config) if sharding else nullcontext():
        return checked_networks(task, task.build_networks(context))


def checked_networks(task: Task, networks: object) -> dict[str, nn.Module]:
    if not isinstance(networks, Mapping) or not all(isinstance(network, nn.Module) for network in networks.values()):
        raise UserError(
            f'{type(task).__name__}.build_networks must return modules by name, such as {{"model": model}}.'
        )
    for name in networks:
        if not name.isidentifier() or hasattr(nn.ModuleDict(), name):
            raise UserError(f"{name!r} cannot name a network: use an identifier that is no attribute of nn.ModuleDict.")
    return dict(networks)


@contextmanager
def in_waves(world: HostGroup, ranks_at_once: int) -> Iterator[None]:
    """A block without collectives that only so many ranks of a node are in at once."""
    mine = Placement.from_environment().local_rank // ranks_at_once
    for wave in range(max(world.all_gather(mine)) + 1):
        with world.sharing_errors():
            if wave == mine:
                yield


@dataclass
class _Zero3Notice:
    """What transformers asks of its DeepSpeed config object. Its own class for that needs accelerate."""

    config: Json

    def is_zero3(self) -> bool:
        return True


@contextmanager
def _transformers_shards(config: Json) -> Iterator[None]:
    from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

    # transformers keeps only a weak reference.
    notice = _Zero3Notice(config)
    set_hf_deepspeed_config(notice)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


def cast_and_place(root: nn.Module, dtype: torch.dtype) -> None:
    for parameter in root.parameters():
        if not hasattr(parameter, "ds_id"):
            parameter.data = parameter.data.to(dtype if parameter.is_floating_point() else parameter.dtype).contiguous()
    # DeepSpeed moves nothing of a model that is already sharded.
    for module in root.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # Buffers keep their precision, but batch_norm refuses statistics of another dtype than its weights'.
            follows_weights = name in ("running_mean", "running_var") and getattr(module, "affine", False)
            wanted = device(), dtype if follows_weights else buffer.dtype
            if (buffer.device, buffer.dtype) != wanted:
                setattr(module, name, buffer.to(*wanted))


def full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def model_size(task: Task, networks: nn.Module, config: TrainConfig) -> ModelSize:
    classes = {*task.recomputed_classes(), *config.recomputed_classes}
    layer = largest_layer(networks, classes) if config.gradient_checkpointing else 0
    trained = sum(math.prod(full_shape(parameter)) for parameter in networks.parameters() if parameter.requires_grad)
    return ModelSize(_hidden_size(networks), layer, trained)


def _hidden_size(networks: nn.Module) -> int:
    """The configured hidden size, or else the commonest input width, since diffusion models state none."""
    for network in networks.children():
        if isinstance(size := getattr(getattr(network, "config", None), "hidden_size", None), int):
            return size
    widths = Counter(shape[1] for shape in map(full_shape, networks.parameters()) if len(shape) > 1)
    return widths.most_common(1)[0][0] if widths else 1
