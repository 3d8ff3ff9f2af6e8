"""What `deepspeed.initialize` does around its engine, for a `ScriptEngine`."""

from contextlib import AbstractContextManager
from typing import Any

import deepspeed
from deepspeed import initialize as stock_initialize
from deepspeed.moe.utils import has_moe_layers
from torch import nn

from dstrainer.errors import UserError
from dstrainer.utils.replacing import replaced
from dstrainer.zero.config.read import lookup
from dstrainer.zero.script.engine import ScriptEngine
from dstrainer.zero.script.groups import script_optimizer, script_scheduler
from dstrainer.zero.script.settings import given_config, script_settings

__all__ = ["DEFAULT_PORT", "initializing_with", "start_script_engine", "stock_initialize"]

DEFAULT_PORT: int = deepspeed.TORCH_DISTRIBUTED_DEFAULT_PORT


def start_script_engine(
    *,
    args: Any,
    model: nn.Module | None,
    optimizer: Any,
    model_parameters: Any,
    lr_scheduler: Any,
    config: Any,
    config_params: Any,
    distributed_port: int,
    dist_init_required: bool | None,
    mpu: Any,
    mesh_param: Any,
    **data_arguments: Any,
) -> ScriptEngine | None:
    """Takes `deepspeed.initialize`'s arguments. None if they name no optimizer, as for a reference model."""
    file = given_config(args, config_params if config is None else config)
    if model is None or (optimizer is None and not lookup(file, "optimizer.type")):
        return None
    is_parallel = mpu is not None or mesh_param or isinstance(model, deepspeed.PipelineModule)
    if is_parallel or has_moe_layers(model)[0]:
        raise UserError(
            "Lean offload is data-parallel only: it takes no mpu, mesh_param, PipelineModule or DeepSpeed MoE layer. "
            "Use deepspeed.initialize for this model."
        )
    deepspeed.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    settings = script_settings(file)
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    optimizer = script_optimizer(optimizer, parameters, file)
    engine = ScriptEngine(model, optimizer, settings, dist_init_required=dist_init_required, **data_arguments)
    engine.deepspeed.lr_scheduler = script_scheduler(lr_scheduler, optimizer, file)
    return engine


def initializing_with(initialize: Any) -> AbstractContextManager[None]:
    """A block in which other libraries' calls of `deepspeed.initialize` reach this function."""
    return replaced(deepspeed, "initialize", initialize)
