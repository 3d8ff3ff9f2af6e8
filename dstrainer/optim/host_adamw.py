"""AdamW for fp32 parameters in host memory, with 8-bit moments and one fused kernel call a step."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from dstrainer.errors import UserError
from dstrainer.optim import kernel, quantize

# A parameter with fewer elements keeps fp32 moments.
MIN_8BIT_SIZE = 4096

_FP32_KEYS = ("exp_avg", "exp_avg_sq")
_8BIT_KEYS = tuple(quantize.layout(0))
# An element's rounding noise follows from its parameter's `noise_origin`. By default those lie this far apart.
_DEFAULT_ORIGIN_SPACING = 1_000_003


class OptimizerError(UserError, ValueError):
    """A refused setting or tensor. It is also a ValueError, which is what callers of torch's optimizers expect."""


class HostAdamW8bit(Optimizer):
    """`torch.optim.AdamW` with about two bytes of state per parameter. See docs/optimizer.md.

    `foreach` and `fused` have no effect. `amsgrad`, `capturable` and `differentiable` are refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        kernel.instruction_set()  # A broken installation shows now, and not after the first backward pass.
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "capturable": capturable, "differentiable": differentiable}
        # The parameters are checked in step(): DeepSpeed swaps 16-bit device weights for host masters in between.
        super().__init__(params, numbers | flags)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, unless its hyperparameters are invalid."""
        Hyperparameters.from_group(self.defaults | param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float] | None = None,
        *,
        grad_scale: float = 1.0,
        outputs: Mapping[Tensor, Tensor] | None = None,
    ) -> float | None:
        """Update every parameter that has a gradient. A step that is refused changes nothing.

        Each gradient is multiplied by `grad_scale` as it is read. `outputs` maps a parameter to a bf16 or fp16 host
        tensor that receives its new value; that may be its own gradient.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not math.isfinite(grad_scale):
            raise OptimizerError(f"grad_scale is {grad_scale}, which would ruin every weight. Skip this step instead.")
        # Everything is checked before anything is written.
        updates = list(self._updates(outputs or {}))
        if len({id(update.param) for update in updates}) < len(updates):
            raise OptimizerError("HostAdamW8bit was given the same parameter twice. List each parameter once.")
        kernel.adamw([update.segment(float(grad_scale)) for update in updates])
        for update in updates:
            update.finish(self.state[update.param])
        return loss

    def _updates(self, outputs: Mapping[Tensor, Tensor]) -> Iterator["_Update"]:
        """A checked update for each parameter that has a gradient."""
        index = 0
        for group_number, group in enumerate(self.param_groups):
            hyperparameters = Hyperparameters.from_group(group)
            for position, param in enumerate(group["params"]):
                index += 1
                if param.grad is None:
                    continue
                state = {"step": 0, "noise_origin": index * _DEFAULT_ORIGIN_SPACING} | self.state.get(param, {})
                try:
                    yield _Update(param, state, outputs.get(param), hyperparameters)
                except OptimizerError as error:
                    name = group["param_names"][position] if "param_names" in group else position
                    raise OptimizerError(f"HostAdamW8bit, parameter {name} of group {group_number}: {error}") from None

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of the state. It goes around torch's loader, which would cast the codes to fp32."""
        copies: dict[Tensor, dict[str, Any]] = {}

        def withhold_state(_: Optimizer, saved: StateDict) -> StateDict:
            keys = chain.from_iterable(group["params"] for group in saved["param_groups"])
            params = chain.from_iterable(group["params"] for group in self.param_groups)
            for key, param in zip(keys, params, strict=False):  # torch's loader reports a mismatch.
                if key in saved["state"]:
                    copies[param] = {name: _host_copy(value) for name, value in saved["state"][key].items()}
            return saved | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(copies), prepend=True),
        ):
            super().load_state_dict(state_dict)


@dataclass(frozen=True)
class Hyperparameters:
    """A group's hyperparameters, checked."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "Hyperparameters":
        for flag in ("amsgrad", "capturable", "differentiable"):
            if group.get(flag):
                raise OptimizerError(f"HostAdamW8bit does not support {flag}. Turn it off, or use torch.optim.AdamW.")
        try:
            beta1, beta2 = group["betas"]
        except (TypeError, ValueError):
            raise OptimizerError(f"betas is {group['betas']!r}. Give two numbers, such as (0.9, 0.999).") from None
        return cls(
            lr=_checked_number("lr", group["lr"]),
            beta1=_checked_number("betas[0]", beta1, below=1),
            beta2=_checked_number("betas[1]", beta2, below=1),
            eps=_checked_number("eps", group["eps"]),
            weight_decay=_checked_number("weight_decay", group["weight_decay"]),
            maximize=bool(group.get("maximize")),
        )

    def coefficients(self, step: int, grad_scale: float) -> kernel.Coefficients:
        """The kernel's constants for one step, with both bias corrections folded into the step size and eps."""
        root_correction = math.sqrt(1 - self.beta2**step)
        return kernel.Coefficients(
            grad_scale=-grad_scale if self.maximize else grad_scale,
            beta1=self.beta1,
            one_minus_beta1=1 - self.beta1,
            beta2=self.beta2,
            one_minus_beta2=1 - self.beta2,
            weight_factor=1 - self.lr * self.weight_decay,
            step_size=self.lr * root_correction / (1 - self.beta1**step),
            eps=self.eps * root_correction,
        )


class _Update:
    """One parameter's part in a step. It checks every tensor that the kernel will touch, and keeps them alive."""

    def __init__(
        self, param: Tensor, state: dict[str, Any], output: Tensor | None, hyperparameters: Hyperparameters
    ) -> None:
        assert param.grad is not None
        length = param.numel()
        self.param = param
        self.state = state
        self.output = output
        self.hyperparameters = hyperparameters
        self.weight = _checked_dense("the parameter", param, (torch.float32,), length).contiguous()
        self.grad = _checked_dense("its gradient", param.grad, tuple(kernel.FORMATS), length).contiguous()
        self.step = _checked_counter(state, "step") + 1
        self.noise_origin = _checked_counter(state, "noise_origin")
        self.moments = [
            _checked_writable(f"its state {key!r}", state.get(key), (dtype,), count)
            for key, (dtype, count) in self._ensure_moments().items()
        ]
        if output is not None:
            _checked_writable("its output", output, (torch.bfloat16, torch.float16), length)
            same_as_grad = (output.data_ptr(), output.nbytes) == (self.grad.data_ptr(), self.grad.nbytes)
            if _overlap(output, self.weight) or (_overlap(output, self.grad) and not same_as_grad):
                raise OptimizerError("its output overlaps it or part of its gradient. Give a tensor of its own.")

    def _ensure_moments(self) -> dict[str, tuple[torch.dtype, int]]:
        """Give a new state zero moments. Return the dtype and the length that each of its tensors must have."""
        length = self.param.numel()
        has_fp32 = any(key in self.state for key in _FP32_KEYS)
        has_8bit = any(key in self.state for key in _8BIT_KEYS)
        if has_fp32 and has_8bit:
            raise OptimizerError("its state has both fp32 and 8-bit moments. Keep one form.")
        fp32 = has_fp32 or (not has_8bit and length < MIN_8BIT_SIZE)
        layout = dict.fromkeys(_FP32_KEYS, (torch.float32, length)) if fp32 else quantize.layout(length)
        if self.step == 1 and not (has_fp32 or has_8bit):
            for key, (dtype, count) in layout.items():
                self.state[key] = self.weight.new_zeros(self.param.shape if fp32 else count, dtype=dtype)
        return layout

    def segment(self, grad_scale: float) -> kernel.Segment:
        """This parameter's entry in the kernel call."""
        return kernel.Segment(
            self.weight.data_ptr(),
            self.grad.data_ptr(),
            None if self.output is None else self.output.data_ptr(),
            *(tensor.data_ptr() for tensor in self.moments),
            length=self.weight.numel(),
            grad_format=kernel.FORMATS[self.grad.dtype],
            output_format=0 if self.output is None else kernel.FORMATS[self.output.dtype],
            noise_origin=self.noise_origin % 2**32,
            step=self.step % 2**32,
            coefficients=self.hyperparameters.coefficients(self.step, grad_scale),
        )

    def finish(self, live_state: dict[str, Any]) -> None:
        """After the kernel has run, store the state, and copy back a parameter that is not contiguous."""
        live_state.update(self.state, step=self.step)
        if self.weight is not self.param:
            self.param.copy_(self.weight)
        # Autograd cannot see the kernel's writes, and would accept a backward pass through the old values.
        written = [self.param] if self.output is None else [self.param, self.output]
        torch.autograd.graph.increment_version(written)


def _checked_number(name: str, value: Any, below: float = math.inf) -> float:
    try:
        if 0 <= value < below:
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    limit = "" if math.isinf(below) else f" and below {below}"
    raise OptimizerError(f"{name} is {value!r}. Give one finite number, at least 0{limit}.")


def _checked_counter(state: Mapping[str, Any], key: str) -> int:
    value = state[key]
    if isinstance(value, Tensor) and value.numel() == 1:  # As torch's AdamW keeps its step.
        value = value.item()
    if not (isinstance(value, int | float) and 0 <= value < 2**63 and value == int(value)):
        raise OptimizerError(f"its state {key!r} is {value!r}. Give a whole number from 0 to 2**63 - 1.")
    return int(value)


def _checked_dense(what: str, tensor: Any, dtypes: tuple[torch.dtype, ...], length: int) -> Tensor:
    """The tensor, if it is a plain host tensor of this length and one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise OptimizerError(f"{what} is missing or not a tensor. Give a tensor of {length} elements.")
    if not tensor.is_cpu:
        raise OptimizerError(f"{what} is on {tensor.device}. Move it to the CPU, or offload the optimizer.")
    if tensor.dtype not in dtypes:
        raise OptimizerError(f"{what} is {tensor.dtype}. Keep it in {' or '.join(map(str, dtypes))}.")
    if tensor.numel() != length:
        raise OptimizerError(f"{what} has {tensor.numel()} elements. Give one of {length}.")
    if tensor.layout != torch.strided or (length and not _has_memory(tensor)):
        raise OptimizerError(f"{what} is sparse or has no memory of its own. Give a plain dense tensor.")
    return tensor


def _checked_writable(what: str, tensor: Any, dtypes: tuple[torch.dtype, ...], length: int) -> Tensor:
    """The tensor, if the kernel can write to it in place."""
    if not _checked_dense(what, tensor, dtypes, length).is_contiguous():
        raise OptimizerError(f"{what} is not contiguous. Give a contiguous tensor.")
    return tensor


def _has_memory(tensor: Tensor) -> bool:
    """False for wrappers such as DTensor, and for a tensor whose storage was freed."""
    return tensor.data_ptr() != 0 and tensor.untyped_storage().nbytes() != 0


def _overlap(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() < other.data_ptr() + other.nbytes and other.data_ptr() < one.data_ptr() + one.nbytes


def _host_copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to("cpu", memory_format=torch.contiguous_format, copy=True)
