"""Load models a tensor at a time, so that under ZeRO-3 no rank ever holds one whole."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from dstrainer.api.task import BuildContext
from dstrainer.checkpoint.originals import ATTRIBUTE, Original, loses_bits
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component, Weights
from dstrainer.utils.text import abridged


def plain_context(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> BuildContext:
    """For building networks outside a run."""
    return BuildContext(dtype, torch.device(device), 0, nullcontext, lambda parameters: nullcontext())


def load_diffusers(
    model_class: Any,
    component: Component,
    context: BuildContext,
    *,
    changes: Mapping[str, Any] | None = None,
    may_lack: Sequence[str] = (),
    widened: Sequence[str] = (),
) -> Any:
    """The model with the component's config and weights. diffusers' `from_pretrained` fails inside ZeRO-3's Init.

    `changes` overrule the config. A tensor whose name begins with one of `may_lack`, and that the files lack, has the
    value that its module's class gives it: the same under any layout. The tensors in `widened` may have more input
    channels than the files' have, which start at zero.
    """
    from diffusers.models.modeling_utils import no_init_weights

    config = {**component.config, **(changes or {})}
    if context.shapes_only:
        with _default_dtype(context.dtype):
            return model_class.from_config(config)
    weights = component.weights()
    outline, places = _outline(model_class, config)
    shapes = {name: tuple(tensor.shape) for name, tensor in outline.state_dict().items()}
    fresh = [name for name in shapes if name not in weights.shapes and name.startswith(tuple(may_lack))]
    _check_fit(component, model_class, {n: s for n, s in shapes.items() if n not in fresh}, weights, widened)
    if fresh:
        outline, _ = _outline(model_class, config, real={places[name] for name in fresh if name in places})
    with context.loading():
        with _default_dtype(context.dtype), torch.random.fork_rng([]), no_init_weights(), context.sharded():
            model = model_class.from_config(config)
        # Under ZeRO-3 they were computed in 16 bits, which would ruin a table of rotations.
        for name, buffer in outline.named_buffers():
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, weights.read(name) if name in weights.shapes else buffer)
        for name, parameter in model.named_parameters():
            value = (
                outline.get_parameter(name) if name in fresh else _with_zero_channels(weights.read(name), shapes[name])
            )
            with context.gathered([parameter]), torch.no_grad():
                parameter.copy_(value)
            if name not in fresh and loses_bits(value.dtype, context.dtype):
                setattr(parameter, ATTRIBUTE, _original(weights, name, shapes[name]))
        # ZeRO-3 has put each shard in its place already.
        return model if hasattr(next(model.parameters()), "ds_id") else model.to(context.device)


def load_transformers(model_class: Any, component: Component, dtype: torch.dtype, may_lack: Sequence[str] = ()) -> Any:
    """While a task builds its networks under ZeRO-3, transformers loads straight into shards by itself."""
    folder = component.weight_files()[0].parent
    component.config  # noqa: B018 (fetches the file)
    variant = component.variant if component.has_variant() else None
    with component.loading("weights"):
        model, report = model_class.from_pretrained(
            folder, variant=variant, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if lacking := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])} - {*may_lack}):
        raise UserError(f"{component} has no weights of the right shape for {abridged(lacking)}. Give a whole model.")
    return model


def _outline(model_class: Any, config: dict[str, Any], real: Collection[int] = ()) -> tuple[nn.Module, dict[str, int]]:
    """The model with real buffers, and each parameter's place in the order of creation. Only `real` ones have data."""
    made: list[nn.Parameter] = []

    def on_creation(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        made.append(parameter if len(made) in real else nn.Parameter(parameter.to("meta"), parameter.requires_grad))
        return made[-1]

    with nn.modules.module.register_module_parameter_registration_hook(on_creation):
        model = model_class.from_config(config)
    places = {id(parameter): place for place, parameter in enumerate(made)}
    return model, {name: places[id(each)] for name, each in model.named_parameters() if id(each) in places}


def _check_fit(
    component: Component, model_class: Any, shapes: dict[str, tuple[int, ...]], weights: Weights, widened: Sequence[str]
) -> None:
    def fits(name: str) -> bool:
        stored, shape = weights.shapes.get(name, None), shapes[name]
        if stored and name in widened:
            return stored[1] <= shape[1] and (stored[0], *stored[2:]) == (shape[0], *shape[2:])
        return stored == shape

    if lacking := [name for name in shapes if not fits(name)]:
        raise UserError(
            f"{component} has no weights of the right shape for {abridged(lacking)} of {model_class.__name__}. "
            "Give a complete model that fits its config.json."
        )


def _original(weights: Weights, name: str, shape: tuple[int, ...]) -> Original:
    stored = weights.original(name)
    if weights.shapes[name] == shape:
        return stored
    return Original(
        stored.dtype, lambda start, stop: _with_zero_channels(weights.read(name), shape).view(-1)[start:stop]
    )


def _with_zero_channels(weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if weight.shape == shape:
        return weight
    return torch.cat([weight, weight.new_zeros(shape[0], shape[1] - weight.shape[1], *shape[2:])], dim=1)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
