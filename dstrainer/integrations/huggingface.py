"""Lean offload for a transformers Trainer or an Accelerator. Both start DeepSpeed in `Accelerator.prepare`."""

from collections.abc import Callable
from typing import Any

import torch

from dstrainer.errors import UserError
from dstrainer.integrations.plain_deepspeed import initialize
from dstrainer.zero.script.initialize import initializing_with

_MARK = "_uses_lean_offload"


def use_lean_offload(trainer: Any) -> None:
    """Give the engine that this trainer trains lean offload and 8-bit optimizer state.

    Call it on a transformers `Trainer`, or a subclass such as TRL's, before `train()`. Or call it on an `Accelerator`
    before `prepare()`. Other engines, such as a reference model's, stay as they are.
    """
    if hasattr(trainer, "create_accelerator_and_postprocess"):
        _patch_trainer(trainer)
    elif hasattr(trainer, "deepspeed_engine_wrapped"):
        _patch_accelerator(trainer)
    else:
        raise UserError(
            f"use_lean_offload takes a transformers Trainer or an Accelerator, not a {type(trainer).__name__}. In a "
            "plain DeepSpeed script, call dstrainer.integrations.initialize in the place of deepspeed.initialize."
        )


def _patch_trainer(trainer: Any) -> None:
    _require_unstarted_deepspeed(trainer.accelerator)
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise UserError(
            "Under DeepSpeed, Trainer discards the optimizer and the scheduler of `optimizers=`, and makes its own. "
            "Leave that argument out, and use TrainingArguments, or override create_optimizer and create_scheduler."
        )
    _patch_accelerator(trainer.accelerator)
    create_accelerator = trainer.create_accelerator_and_postprocess

    def create_lean_accelerator() -> None:
        create_accelerator()
        _patch_accelerator(trainer.accelerator)

    # A hyperparameter search makes a new one for each trial.
    trainer.create_accelerator_and_postprocess = create_lean_accelerator


def _patch_accelerator(accelerator: Any) -> None:
    if vars(accelerator).get(_MARK):
        return
    _require_unstarted_deepspeed(accelerator)
    accelerator.prepare = _lean_prepare(accelerator, accelerator.prepare)
    setattr(accelerator, _MARK, True)


def _require_unstarted_deepspeed(accelerator: Any) -> None:
    if getattr(accelerator.state, "deepspeed_plugin", None) is None:
        raise UserError(
            "Lean offload needs DeepSpeed, which this run does not use. Give TrainingArguments `deepspeed=`, or the "
            'Accelerator a DeepSpeedPlugin, with {"zero_optimization": {"stage": 2}} in its config. Leave use_cpu off.'
        )
    if accelerator.deepspeed_engine_wrapped is not None:
        raise UserError("DeepSpeed has started already. Call use_lean_offload before train(), evaluate() or prepare().")


def _lean_prepare(accelerator: Any, prepare: Callable[..., Any]) -> Callable[..., Any]:
    from accelerate.utils import DummyOptim

    def lean_prepare(*objects: Any, **options: Any) -> Any:
        if not any(isinstance(each, torch.optim.Optimizer | DummyOptim) for each in objects):
            return prepare(*objects, **options)
        # Otherwise accelerate compiles DeepSpeedCPUAdam, and puts it in the place of any optimizer at all.
        accelerator.state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = False
        with initializing_with(initialize):
            return prepare(*objects, **options)

    return lean_prepare
