"""Load diffusers and transformers models so that under ZeRO-3 no rank ever holds one whole."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrainer.api.task import BuildContext
from dstrainer.checkpoint.originals import ATTRIBUTE, Original, loses_bits, mark_rounded
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component, Weights
from dstrainer.models.quantized_linear import QuantizedLinear, mark_quantizable, quantizable_layers
from dstrainer.tensors.quantized import quantized_weights
from dstrainer.utils.text import abridged

logger = logging.getLogger(__name__)

# What our own tasks add to a transformer that they export. Distill reads its audio input itself, and the other tasks
# refuse such a model for its channels. UnifiedVideoFlow's is a whole Wan without its second stream.
_AUDIO_INPUT = "audio."
_SECOND_STREAM = "auxiliary_"


def plain_context(device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> BuildContext:
    """A context for building networks outside a run, without sharding."""
    return BuildContext(dtype, torch.device(device), 0, nullcontext, lambda parameters: nullcontext())


def load_diffusers(
    model_class: Any,
    component: Component,
    context: BuildContext,
    *,
    changes: Mapping[str, Any] | None = None,
    may_lack: Sequence[str] = (),
    widened: Sequence[str] = (),
    quantize: str | None = None,
) -> Any:
    """Load a diffusers model a tensor at a time. Its own `from_pretrained` fails inside ZeRO-3's Init.

    Args:
        changes: Values that override the config's.
        may_lack: Prefixes of tensors that the files need not have. A missing one gets the value that its module's
            class gives it, which is the same under any layout.
        widened: Tensors that may have more input channels than the files' have. The new channels start at zero.
        quantize: `fp8` or `nf4`, for the linear layers of the blocks. Those can then not be trained.
    """
    from diffusers.models.modeling_utils import no_init_weights

    config = {**component.config, **(changes or {})}
    if context.shapes_only:
        with _default_dtype(context.dtype):
            model = model_class.from_config(config)
        if quantize:
            mark_quantizable(model, quantize, except_for=widened)
        if stored := component.local_weights():
            rounded = {name for name in stored.shapes if loses_bits(stored.original(name).dtype, context.dtype)}
            mark_rounded(parameter for name, parameter in model.named_parameters() if name in rounded)
        return model

    weights = component.weights()
    skeleton, creation_order = _build_skeleton(model_class, config)
    shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
    new_names = [name for name in shapes if name not in weights.shapes and name.startswith(tuple(may_lack))]
    needed_shapes = {name: shape for name, shape in shapes.items() if name not in new_names}
    _check_shapes(component, model_class, needed_shapes, weights, widened)
    _check_all_used(component, skeleton, weights)
    if new_names:
        initialized = {creation_order[name] for name in new_names if name in creation_order}
        skeleton, _ = _build_skeleton(model_class, config, initialized)

    with context.loading():
        if quantize:
            model = _build_quantized(model_class, config, context, quantize, [*new_names, *widened])
        else:
            with _default_dtype(context.dtype), torch.random.fork_rng([]), no_init_weights(), context.sharded():
                model = model_class.from_config(config)
        quantized = quantized_weights(model)
        # Under ZeRO-3 the buffers were computed in 16 bits, which would ruin a table of rotary embeddings.
        for name, buffer in skeleton.named_buffers():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, weights.read(name) if name in weights.shapes else buffer)
        for name, parameter in model.named_parameters():
            value: torch.Tensor
            if parameter in quantized:
                value = model.get_submodule(name.removesuffix(".weight")).packed(weights.read(name))
            elif name in new_names:
                value = skeleton.get_parameter(name)
            else:
                value = _with_zero_channels(weights.read(name), shapes[name])
            with context.gathered([parameter]), torch.no_grad():
                parameter.copy_(value)
            if name not in new_names and loses_bits(value.dtype, context.dtype):
                setattr(parameter, ATTRIBUTE, _original(weights, name, shapes[name]))
        return move_unless_sharded(model, context.device)


def load_transformers(model_class: Any, component: Component, dtype: torch.dtype, may_lack: Sequence[str] = ()) -> Any:
    """Load a transformers model from the component's files, which need not have the tensors in `may_lack`."""
    # This also fetches the file.
    config = component.config
    weights = component.weights()
    location = None
    options: dict[str, Any] = {"dtype": dtype}
    if weights.are_as_stored:
        location = component.weight_files()[0].parent
        options["variant"] = component.variant if component.has_variant() else None
    else:
        options["config"] = model_class.config_class.from_dict(config)
        options["state_dict"] = {name: _cast_if_float(weights.read(name), dtype) for name in weights.shapes}
    with component.loading("weights"):
        model, unloaded, unused = _from_pretrained(model_class, location, **options)
    lacking = sorted(set(unloaded) - set(may_lack))
    if lacking:
        raise UserError(f"{component} has no weights of the right shape for {abridged(lacking)}. Give a whole model.")
    # A head or a decoder beside the model changes nothing of what it computes.
    own_parts = tuple(f"{name}." for name, _ in model.named_children())
    _refuse_unused(component, model, [name for name in unused if name.startswith(own_parts)])
    return model


def from_pretrained(model_class: Any, location: Path | str, **options: Any) -> tuple[Any, list[str]]:
    """Call transformers' `from_pretrained`. Return the model, and the names of its missing or misshapen tensors.

    While a task builds its networks under ZeRO-3, transformers loads straight into shards by itself.
    """
    model, unloaded, _ = _from_pretrained(model_class, location, **options)
    return model, unloaded


def _from_pretrained(model_class: Any, location: Path | str | None, **options: Any) -> tuple[Any, list[str], list[str]]:
    """The same, and then the names of the stored tensors that the model has no place for."""
    # transformers is asked only to report a misshapen tensor, since its own error does not name it.
    model, report = model_class.from_pretrained(
        location, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    return model, sorted([*report["missing_keys"], *misshapen]), sorted(report["unexpected_keys"])


def _cast_if_float(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def move_unless_sharded(model: Any, device: torch.device) -> Any:
    """Move a model to the device, unless ZeRO-3 has already put each shard in its place."""
    is_sharded = hasattr(next(model.parameters()), "ds_id")
    return model if is_sharded else model.to(device)


def _build_skeleton(
    model_class: Any, config: dict[str, Any], initialized: Collection[int] = ()
) -> tuple[nn.Module, dict[str, int]]:
    """Build the model with real buffers and meta parameters. Return it, and each parameter's index in creation order.

    The parameters whose indices are in `initialized` keep their data.
    """
    created: list[nn.Parameter] = []

    def on_creation(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if len(created) not in initialized:
            parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        created.append(parameter)
        return parameter

    with nn.modules.module.register_module_parameter_registration_hook(on_creation):
        model = model_class.from_config(config)
    index_by_id = {id(parameter): index for index, parameter in enumerate(created)}
    creation_order = {}
    for name, parameter in model.named_parameters():
        if id(parameter) in index_by_id:
            creation_order[name] = index_by_id[id(parameter)]
    return model, creation_order


def _build_quantized(
    model_class: Any, config: dict[str, Any], context: BuildContext, kind: str, plain: Sequence[str]
) -> Any:
    """Build the model with empty parameters, and never with plain weights for the layers that are quantized."""
    with torch.random.fork_rng([]):
        model, _ = _build_skeleton(model_class, config)
    names = quantizable_layers(model, except_for=plain)
    replaced = {f"{name}.weight" for name in names}
    # These are few. ZeRO-3 shards them when its engine starts, as it does a LoRA.
    for name, parameter in list(model.named_parameters()):
        if name not in replaced:
            owner, _, attribute = name.rpartition(".")
            empty = torch.empty(parameter.shape, dtype=context.dtype, device=context.device)
            setattr(model.get_submodule(owner), attribute, nn.Parameter(empty, parameter.requires_grad))
    with context.sharded():
        for name in names:
            model.set_submodule(name, QuantizedLinear(model.get_submodule(name), kind, context.device))
    return model


def _check_all_used(component: Component, skeleton: Any, weights: Weights) -> None:
    """Refuse files with tensors that the model has no place for, since it would then be another model than theirs."""
    used = skeleton.state_dict().keys() | dict(skeleton.named_buffers()).keys()
    # diffusers lists those that published files have in vain, such as Wan's norm_added_q.
    known = skeleton._keys_to_ignore_on_load_unexpected or ()
    unused = []
    for name in sorted(weights.shapes.keys() - used):
        if not name.startswith(_AUDIO_INPUT) and not any(re.search(pattern, name) for pattern in known):
            unused.append(name)
    _refuse_unused(component, skeleton, [name for name in unused if not name.startswith(_SECOND_STREAM)])
    if unused:
        logger.warning("%s has UnifiedVideoFlow's second stream, which this task leaves out.", component)


def _refuse_unused(component: Component, model: nn.Module, names: list[str]) -> None:
    if names:
        raise UserError(
            f"{component} has tensors that {type(model).__name__} does not use: {abridged(names)}. Without them it "
            "would be another model. Give one that has no further parts, with the config.json that belongs to it."
        )


def _check_shapes(
    component: Component, model_class: Any, shapes: dict[str, tuple[int, ...]], weights: Weights, widened: Sequence[str]
) -> None:
    def fits(name: str) -> bool:
        stored = weights.shapes.get(name)
        shape = shapes[name]
        if stored and name in widened:
            return stored[1] <= shape[1] and stored[0] == shape[0] and stored[2:] == shape[2:]
        return stored == shape

    lacking = [name for name in shapes if not fits(name)]
    if lacking:
        raise UserError(
            f"{component} has no weights of the right shape for {abridged(lacking)} of {model_class.__name__}. "
            "Give a complete model that fits its config.json."
        )


def _original(weights: Weights, name: str, shape: tuple[int, ...]) -> Original:
    """A handle on the tensor in its stored precision, widened to `shape`."""
    stored = weights.original(name)
    if weights.shapes[name] == shape:
        return stored

    def read_widened(start: int, stop: int) -> torch.Tensor:
        return _with_zero_channels(weights.read(name), shape).view(-1)[start:stop]

    return Original(stored.dtype, read_widened)


def _with_zero_channels(weight: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Pad a convolution's input channels with zeros, up to `shape`."""
    if weight.shape == shape:
        return weight
    zeros = weight.new_zeros(shape[0], shape[1] - weight.shape[1], *shape[2:])
    return torch.cat([weight, zeros], dim=1)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
