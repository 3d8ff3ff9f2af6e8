"""A script's optimizer and scheduler. The optimizer never steps: its groups only say how each parameter is updated."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed.runtime import lr_schedules
from torch import nn

from dstrainer.errors import UserError
from dstrainer.tensors.keys import DEFAULT_NETWORK, tensor_key
from dstrainer.zero.config.read import Json, lookup
from dstrainer.zero.config.validate import is_adam_block

# By library, the optimizers that compute Adam. A subclass may not, so it is not taken for one.
_ADAMS = {
    "torch": "Adam AdamW",
    "deepspeed": "DeepSpeedCPUAdam FusedAdam",
    "dstrainer": "HostAdamW8bit",
    "bitsandbytes": "AdamW AdamW8bit AdamW32bit PagedAdamW PagedAdamW8bit PagedAdamW32bit",
}
# Each flag of a group, with the value that AdamW has.
_FLAGS = {"amsgrad": False, "maximize": False, "bias_correction": True, "max_unorm": 0, "percentile_clipping": 100}


def script_optimizer(given: Any, model_parameters: Any, config: Json) -> torch.optim.Optimizer:
    """The optimizer that DeepSpeed would step: the script's own, its factory's, or else the config's."""
    if given is None:
        optimizer = _from_config(config, model_parameters)
    elif isinstance(given, torch.optim.Optimizer):
        optimizer = given
    else:
        optimizer = given(model_parameters)
    kind = type(optimizer)
    if kind.__name__ not in _ADAMS.get(kind.__module__.partition(".")[0], "").split():
        raise UserError(
            f"Lean offload computes AdamW, and the script's optimizer is {kind.__module__}.{kind.__name__}. Use "
            'torch.optim.AdamW (in a Trainer, optim="adamw_torch"), or do without dstrainer.'
        )
    if any(optimizer.state.values()):
        raise UserError(
            "The script's optimizer has state already, which would be lost. Start DeepSpeed with a new optimizer, and "
            "resume with load_checkpoint."
        )
    # As DeepSpeed does.
    optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
    group_rates(optimizer)
    return optimizer


def group_rates(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's present hyperparameters, as plain numbers."""
    rates = []
    for number, group in enumerate(optimizer.param_groups):
        for flag, usual in _FLAGS.items():
            if group.get(flag, usual) != usual:
                raise UserError(f"Lean offload has no {flag}={group[flag]}, which group {number} sets. Remove it.")
        is_decoupled = group.get("decoupled_weight_decay", getattr(optimizer, "adam_w_mode", True))
        if group["weight_decay"] and not is_decoupled:
            raise UserError(
                f"Group {number} adds its weight decay to the gradient, as Adam does, and lean offload decays as "
                "AdamW does. Use AdamW, or set weight_decay to 0."
            )
        numbers = {name: float(group[name]) for name in ("lr", "eps", "weight_decay")}
        rates.append(numbers | {"betas": tuple(map(float, group["betas"]))})
    return rates


def trained_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, tuple[nn.Parameter, int]]:
    """By key and in the model's order, each parameter that is trained, with the number of its group."""
    numbers: dict[nn.Parameter, int] = {}
    for number, group in enumerate(optimizer.param_groups):
        numbers |= {parameter: number for parameter in group["params"] if parameter.requires_grad}
    trained = {}
    for name, parameter in model.named_parameters():
        if parameter in numbers:
            trained[tensor_key(DEFAULT_NETWORK, name)] = (parameter, numbers.pop(parameter))
    if numbers:
        raise UserError(f"The optimizer has {len(numbers)} parameter(s) that the model lacks. Add them to the model.")
    if not trained:
        raise UserError("None of the optimizer's parameters needs a gradient, so there is nothing to train.")
    return trained


def script_scheduler(given: Any, optimizer: torch.optim.Optimizer, config: Json) -> Any:
    """The scheduler that DeepSpeed would step: the script's own, its factory's, the config's, or None."""
    if given is not None:
        return given(optimizer) if callable(given) else given
    name = lookup(config, "scheduler.type")
    if name is None:
        return None
    kind = getattr(lr_schedules, name, None) or getattr(torch.optim.lr_scheduler, name, None)
    if kind is None:
        raise UserError(f"scheduler.type is {name!r}, which is a scheduler of neither DeepSpeed nor torch.")
    return kind(optimizer, **lookup(config, "scheduler.params") or {})


def _from_config(config: Json, model_parameters: Any) -> torch.optim.Optimizer:
    """torch's stand-in for the config's optimizer, since DeepSpeed's would be compiled for nothing."""
    kind = str(lookup(config, "optimizer.type"))
    if not is_adam_block(config):
        raise UserError(f'Lean offload computes AdamW, and optimizer.type is {kind!r}. Write "AdamW" there.')
    params: Mapping[str, Any] = lookup(config, "optimizer.params") or {}
    is_decoupled = kind.lower() == "adamw" or bool(params.get("adam_w_mode", True))
    rates = {name: params[name] for name in ("lr", "betas", "eps", "weight_decay") if name in params}
    if params.get("torch_adam") and is_decoupled:
        # With torch's default decay.
        return torch.optim.AdamW(model_parameters, **rates)
    return torch.optim.Adam(model_parameters, decoupled_weight_decay=is_decoupled, **rates)
