"""Give a model a LoRA adapter, through peft."""

import re
from typing import Any

from torch import nn

from dstrainer.errors import UserError
from dstrainer.models.fused_experts import fused_experts
from dstrainer.models.lora_options import Lora
from dstrainer.models.multimodal import is_in_tower, tower_names
from dstrainer.tensors.quantized import quantized_weights
from dstrainer.utils.seeding import seed_host_and_device


def with_lora(
    model: Any,
    options: Lora,
    seed: int,
    *,
    task_type: str | None = "CAUSAL_LM",
    default_targets: str = "all-linear",
    keep_tied: bool = False,
) -> nn.Module:
    """Return the model with an adapter, or as it is if the rank is 0.

    `default_targets` is a regular expression for the whole names of the modules to adapt. With `keep_tied`, the
    trained copies of a tied embedding and head are one tensor.
    """
    if options.rank <= 0:
        if options != Lora():
            raise UserError("The --task.lora options need --task.lora.rank above 0.")
        return model
    try:
        import peft
    except ImportError:
        raise UserError("--task.lora.rank needs the `lora` extra: pip install peft") from None
    _check_names(model, options)
    modules, parameters = _split_targets(model, options.target_modules)
    config = peft.LoraConfig(
        task_type=task_type,
        r=options.rank,
        lora_alpha=2 * options.rank if options.alpha is None else options.alpha,
        lora_dropout=options.dropout,
        target_modules=modules if options.target_modules else default_targets,
        target_parameters=parameters or None,
        exclude_modules=_tower_pattern(model),
        modules_to_save=options.modules_to_save or None,
        ensure_weight_tying=keep_tied,
    )
    # Loading draws other random numbers under ZeRO-3 than under the other stages.
    seed_host_and_device(seed, "lora")
    try:
        adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--task.lora: {error}") from None
    # peft excludes the towers from its targets only, and not from the modules that it trains in full.
    for name, parameter in model.named_parameters():
        if is_in_tower(model, name):
            parameter.requires_grad_(False)
    return adapted


def _tower_pattern(model: nn.Module) -> str | None:
    """A regular expression for the names of the modules that text never reaches."""
    towers = "|".join(map(re.escape, tower_names(model)))
    return rf"({towers})(\..*)?" if towers else None


def _split_targets(model: nn.Module, targets: list[str]) -> tuple[list[str], list[str]]:
    """The targets that name modules, and those that name fused experts, which peft takes as parameters.

    A name that both have, such as `down_proj`, counts as a module's. For some models peft adds the experts to it.
    """
    names = _module_names(model)
    modules = [target for target in targets if _ends_any(target, names)]
    return modules, [target for target in targets if target not in modules]


def _check_names(model: nn.Module, options: Lora) -> None:
    """Refuse a name that matches nothing. peft passes over it, as long as another one matches."""
    modules = _module_names(model)
    for wanted in options.target_modules:
        _check_name(wanted, modules + _fused_expert_names(model))
    for wanted in options.modules_to_save:
        _check_name(wanted, modules)
    for name, module in model.named_modules():
        # As peft matches them.
        is_saved = name.endswith(tuple(options.modules_to_save))
        if is_saved and quantized_weights(module):
            raise UserError(
                f"--task.lora.modules_to_save: {name} is quantized, so it cannot be trained in full. Adapt it with "
                "--task.lora.target_modules, or train without quantizing."
            )


def _check_name(wanted: str, names: list[str]) -> None:
    if not _ends_any(wanted, names):
        endings = {name.rpartition(".")[2] for name in names}
        listed = ", ".join(sorted(ending for ending in endings if ending and not ending[-1].isdigit()))
        raise UserError(f"--task.lora: the model has no module named {wanted!r} to train. Its names end in {listed}.")


def _ends_any(ending: str, names: list[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for name in names)


def _module_names(model: nn.Module) -> list[str]:
    return [name for name, _ in model.named_modules() if not is_in_tower(model, name)]


def _fused_expert_names(model: nn.Module) -> list[str]:
    return [name for name in fused_experts(model) if not is_in_tower(model, name)]
