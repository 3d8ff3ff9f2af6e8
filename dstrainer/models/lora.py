"""Give a model a LoRA adapter, through peft."""

from typing import Any

from torch import nn

from dstrainer.errors import UserError
from dstrainer.models.lora_options import Lora
from dstrainer.utils.seeding import seed_host_and_device


def with_lora(
    model: Any,
    options: Lora,
    seed: int,
    *,
    task_type: str | None = "CAUSAL_LM",
    default_targets: str = "all-linear",
) -> nn.Module:
    """Return the model with an adapter, or as it is if the rank is 0.

    `default_targets` is a regular expression for the whole names of the modules to adapt.
    """
    if options.rank <= 0:
        if options != Lora():
            raise UserError("The --task.lora options need --task.lora.rank above 0.")
        return model
    try:
        import peft
    except ImportError:
        raise UserError("--task.lora.rank needs the `lora` extra: pip install peft") from None
    _check_module_names(model, options)
    config = peft.LoraConfig(
        task_type=task_type,
        r=options.rank,
        lora_alpha=2 * options.rank if options.alpha is None else options.alpha,
        lora_dropout=options.dropout,
        target_modules=options.target_modules or default_targets,
        modules_to_save=options.modules_to_save or None,
    )
    # Loading draws other random numbers under ZeRO-3 than under the other stages.
    seed_host_and_device(seed, "lora")
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--task.lora: {error}") from None


def _check_module_names(model: nn.Module, options: Lora) -> None:
    """Refuse a name that matches no module. peft passes over it, as long as another one matches."""
    names = [name for name, _ in model.named_modules()]
    for wanted in (*options.target_modules, *options.modules_to_save):
        if any(f".{name}".endswith(f".{wanted}") for name in names):
            continue
        endings = {name.rpartition(".")[2] for name in names}
        listed = ", ".join(sorted(ending for ending in endings if ending and not ending[-1].isdigit()))
        raise UserError(f"--task.lora: the model has no module named {wanted!r}. Its names end in {listed}.")
