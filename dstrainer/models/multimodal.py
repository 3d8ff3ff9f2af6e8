"""Train a model that also takes images or sound on text alone, and keep the parts that text never reaches."""

import inspect
from typing import Any

from torch import nn

_TOWERS = "_frozen_towers"


def is_multimodal(config: Any) -> bool:
    """Whether transformers has an image-text-to-text class for the config that continues a text without an image."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationMixin

    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return False
    model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    required = set()
    for name, argument in inspect.signature(model_class.forward).parameters.items():
        if argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD:
            required.add(name)
    return issubclass(model_class, GenerationMixin) and required <= {"self", "input_ids"}


def freeze_towers(model: Any) -> None:
    """Freeze all but the text decoder and the head. The rest gets no gradient, so weight decay would only erode it."""
    unused = set(model.parameters()) - _text_parameters(model)
    for parameter in unused:
        parameter.requires_grad_(False)
    setattr(model, _TOWERS, _outermost_names(model, unused))


def tower_names(model: nn.Module) -> list[str]:
    """The names of the outermost modules and parameters that `freeze_towers` has frozen."""
    return getattr(model, _TOWERS, [])


def is_in_tower(model: nn.Module, name: str) -> bool:
    return any(f"{name}.".startswith(f"{tower}.") for tower in tower_names(model))


def _text_parameters(model: Any) -> set[nn.Parameter]:
    decoder = model.get_decoder()
    parameters = set(decoder.parameters())
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer is not None:
            parameters.update(layer.parameters())
    # Llama 3.2 Vision skips these layers of its decoder where there is no image.
    for index in getattr(decoder, "cross_attention_layers", ()):
        parameters.difference_update(decoder.layers[index].parameters())
    return parameters


def _outermost_names(module: nn.Module, chosen: set[nn.Parameter], prefix: str = "") -> list[str]:
    """Name the chosen parameters, by their module where it has no others."""
    names = [prefix + name for name, parameter in module.named_parameters(recurse=False) if parameter in chosen]
    for name, child in module.named_children():
        parameters = set(child.parameters())
        if parameters and parameters <= chosen:
            names.append(prefix + name)
        else:
            names += _outermost_names(child, chosen, f"{prefix}{name}.")
    return names
