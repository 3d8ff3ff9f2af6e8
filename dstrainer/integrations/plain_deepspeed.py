"""The stand-in for `deepspeed.initialize`."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from dstrainer.integrations.saving import ScriptCheckpoints
from dstrainer.zero.script.engine import ScriptEngine
from dstrainer.zero.script.initialize import DEFAULT_PORT, start_script_engine, stock_initialize


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = DEFAULT_PORT,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[Any, Any, Any, Any]:
    """Like `deepspeed.initialize`, with lean offload and 8-bit state in the place of the optimizer's step.

    Returns DeepSpeed's engine, its optimizer, its data loader and its scheduler. An engine without an optimizer is
    left as DeepSpeed makes it.
    """
    arguments = dict(locals())
    script_engine = start_script_engine(**arguments)
    if script_engine is None:
        return stock_initialize(**arguments)
    ScriptCheckpoints(script_engine).install()
    if script_engine.world.is_main:
        # Not through `logging`, whose level is the script's.
        print(_announcement(script_engine), file=sys.stderr, flush=True)
    engine = script_engine.deepspeed
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def _announcement(engine: ScriptEngine) -> str:
    parameters = sum(info.numel for info in engine.tensors.values())
    return (
        f"dstrainer: lean offload updates {parameters:,} parameters in {len(engine.optimizer.param_groups)} group(s) "
        f"on the host, under ZeRO-{engine.deepspeed.zero_optimization_stage():d}, with "
        f"{engine.updater.optimizers.describe()}. Rates, clipping and accumulation stay the script's."
    )
