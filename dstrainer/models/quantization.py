"""Keep the frozen base of a LoRA in the types of bitsandbytes, and load models that are stored quantized."""

import copy
import logging
import math
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.quantizers import AutoHfQuantizer

from dstrainer.errors import UserError
from dstrainer.models.fused_experts import fused_experts
from dstrainer.models.pretrained_files import Component
from dstrainer.models.quantized_linear import NF4_BLOCK, release_files
from dstrainer.tensors.quantized import ZERO3_REFUSAL, QuantizedWeight, mark_quantized, quantized_weights

logger = logging.getLogger(__name__)

# By the value of --task.quantize.
_SETTINGS: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
# Formats whose kernels are for inference, and that transformers can turn into plain weights as it loads them.
_DEQUANTIZED_METHODS = ("mxfp4", "fp8", "compressed-tensors")
_FP32 = 4
# The 8-bit scales of 4-bit weights that share one in turn.
_SCALE_BLOCK = 256


class Quantization:
    """How a transformers model is loaded, given --task.quantize and the format that it is stored in."""

    def __init__(self, component: Component, config: Any, wanted: str | None, *, has_lora: bool) -> None:
        self._component = component
        self._config = config
        self._stored = _stored_settings(config)
        self.dequantizes = self._stored.get("quant_method") in _DEQUANTIZED_METHODS
        # The arguments of BitsAndBytesConfig; empty unless the weights stay quantized.
        self._settings = self._choose_settings(wanted)
        if self._settings and not has_lora:
            cause = f"--task.quantize {wanted} makes the weights" if wanted else f"{component} has weights that are"
            remedy = "leave the option out" if not self._stored else "give the model's 16- or 32-bit weights"
            raise UserError(f"{cause} quantized, and those cannot be trained. Add --task.lora.rank 16, or {remedy}.")

    def _choose_settings(self, wanted: str | None) -> dict[str, Any]:
        if wanted is not None and wanted not in _SETTINGS:
            raise UserError(f"--task.quantize is {wanted!r}; it must be one of {', '.join(_SETTINGS)}.")
        if not self._stored:
            return _SETTINGS[wanted] if wanted else {}
        stored = _format_name(self._stored)
        if not (self.dequantizes or _is_bitsandbytes(self._stored)):
            raise UserError(
                f"{self._component} is quantized as {stored}, which dstrainer cannot train. Give the model's 16- or "
                "32-bit weights; --task.quantize nf4 keeps those in 4 bits."
            )
        if wanted not in (None, stored):
            raise UserError(
                f"--task.quantize {wanted}: {self._component} is already quantized, as {stored}. Leave the option "
                "out, or give the model's 16- or 32-bit weights."
            )
        return {} if self.dequantizes else self._stored

    @property
    def keeps_quantized(self) -> bool:
        return bool(self._settings)

    def loading_options(self, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
        """The arguments for `from_pretrained`, which quantizes one tensor at a time on the device."""
        if not (self._settings or self._stored):
            return {}
        if is_deepspeed_zero3_enabled():
            raise UserError(ZERO3_REFUSAL)
        if self.dequantizes:
            config = copy.deepcopy(self._config)
            # transformers removes only the outer settings from the config that is exported.
            vars(config.get_text_config()).pop("quantization_config", None)
            config.quantization_config = self._stored | {"dequantize": True}
            return {"config": config}
        options: dict[str, Any] = {"device_map": {"": device}}
        if not self._stored:
            options["quantization_config"] = BitsAndBytesConfig(**self._settings, bnb_4bit_compute_dtype=dtype)
        return options

    def prepare_loaded(self, model: Any, dtype: torch.dtype) -> None:
        """Make a model that was loaded with `loading_options` fit for training."""
        if self.dequantizes:
            logger.warning(
                "%s is stored as %s, and is trained and exported in plain weights.",
                self._component,
                _format_name(self._stored),
            )
            mark_quantized(model, {})
        elif self._settings:
            layers = _bitsandbytes_layers(model)
            for layer in layers.values():
                _prepare_layer(layer, dtype)
            mark_quantized(model, {name: _describe(layer) for name, layer in layers.items()})
            self._warn_of_fused_experts(model)
            if not self._stored:
                release_files(model)

    def mark_without_weights(self, model: Any) -> None:
        """Mark the layers that loading would quantize. They stay plain, so that a plan can trace them."""
        if self.dequantizes:
            mark_quantized(model, {})
        elif self._settings:
            twin = copy.deepcopy(model)
            quantizer = AutoHfQuantizer.from_config(BitsAndBytesConfig.from_dict(self._settings))
            quantizer.preprocess_model(twin, device_map=None)
            mark_quantized(model, {name: _describe(layer) for name, layer in _bitsandbytes_layers(twin).items()})

    def _warn_of_fused_experts(self, model: Any) -> None:
        in_experts = sum(parameter.numel() for parameter in fused_experts(model).values())
        if in_experts:
            logger.warning(
                "bitsandbytes quantizes linear layers only. The fused experts of %s, with %s parameters, stay in the "
                "training precision, and %s parameters are quantized.",
                self._component,
                f"{in_experts:,}",
                f"{sum(math.prod(weight.shape) for weight in quantized_weights(model).values()):,}",
            )


def _stored_settings(config: Any) -> dict[str, Any]:
    for owner in (config, config.get_text_config()):
        if settings := getattr(owner, "quantization_config", None):
            return dict(settings)
    return {}


def _is_bitsandbytes(settings: dict[str, Any]) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def _format_name(settings: dict[str, Any]) -> str:
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    if settings.get("load_in_8bit"):
        return "int8"
    return str(settings.get("quant_method"))


def _bitsandbytes_layers(model: nn.Module) -> dict[str, Any]:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    return {name: module for name, module in model.named_modules() if isinstance(module, Linear4bit | Linear8bitLt)}


def _is_4bit(layer: Any) -> bool:
    return hasattr(layer, "quant_storage")


def _describe(layer: Any) -> QuantizedWeight:
    shape = (layer.out_features, layer.in_features)
    numel = math.prod(shape)
    if not _is_4bit(layer):
        return QuantizedWeight(shape, numel + _FP32 * layer.out_features)
    blocks = math.ceil(numel / NF4_BLOCK)
    scale_bytes = _FP32 * blocks
    if layer.weight.compress_statistics:
        scale_bytes = blocks + _FP32 * math.ceil(blocks / _SCALE_BLOCK)
    return QuantizedWeight(shape, math.ceil(numel / 2) + scale_bytes)


def _prepare_layer(layer: Any, dtype: torch.dtype) -> None:
    if not _is_4bit(layer):
        layer.register_forward_hook(_release_input)
        # It would say at every call that it quantizes its input from fp16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return
    layer.compute_dtype = dtype
    # A model may store the packed bytes as floats, which the cast to the training precision would destroy.
    layer.weight.data = layer.weight.data.view(torch.uint8)
    layer.weight.quant_storage = torch.uint8
    layer.quant_storage = torch.uint8
    # On such a CPU the first validation would repack the weight for a kernel that has no backward pass.
    layer.support_avx512bf16_for_cpu = False


def _release_input(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    """Drop the input that an 8-bit layer keeps for its weight's gradient.

    A frozen weight needs none, and bitsandbytes keeps it where gradient checkpointing cannot free it.
    """
    context: Any = output.grad_fn
    if context is not None and output.numel():
        context.A = None
        context.tensors = (None, None, None)
