"""The optimizers that a run can use. Each class holds all that is particular to one of them."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch

from dstrainer.errors import UserError
from dstrainer.optim import kernel, quantize_bnb
from dstrainer.optim.host_adamw import MIN_8BIT_SIZE
from dstrainer.optim.moments import ADAM_MOMENTS, Encoding, Moments
from dstrainer.optim.quantize import BLOCK
from dstrainer.tensors.fragment import Fragment

Shape = tuple[int, ...]
ParamGroups = list[dict[str, Any]]

_FP32_BYTES = 4


class OptimizerBackend(ABC):
    """An optimizer's state for a fragment, and what it costs for `dstrainer plan`.

    `encoding_for`, `new_moments` and `state_bytes` assume Adam's two moments. For other state, see `CameBackend`.
    """

    # How its state is stored, in memory and in checkpoints.
    encoding: ClassVar[Encoding]
    # Whether it needs each parameter in its own shape, which rules out sharding.
    needs_whole_tensors: ClassVar[bool] = False

    @abstractmethod
    def describe(self) -> str:
        """A few words for the start-up summary."""

    def encoding_for(self, shape: Shape) -> Encoding:
        """Small parameters keep fp32 moments. The whole parameter's size decides, so that the layout does not."""
        return "fp32" if math.prod(shape) < MIN_8BIT_SIZE else self.encoding

    def new_moments(self, fragment: Fragment, shape: Shape) -> Moments:
        """The tensors of a fragment of a parameter of that shape, on the meta device. They all start as zeros."""
        return Moments.zeros(self.encoding_for(shape), fragment.offset, fragment.length, torch.device("meta"))

    def state_bytes(self, shape: Shape) -> int:
        """The size of a whole parameter's state."""
        numel = math.prod(shape)
        if self.encoding_for(shape) == "fp32":
            return 2 * _FP32_BYTES * numel
        # Each moment has a byte for each element, and a scale for each block.
        return 2 * (numel + _FP32_BYTES * math.ceil(numel / BLOCK))

    def scratch_tensors(self, *, on_cpu: bool) -> int:
        """How many temporary fp32 tensors of a parameter's size its update holds at once."""
        return 0


class TorchBackend(OptimizerBackend):
    """One that runs a torch optimizer."""

    @abstractmethod
    def make_optimizer(self, groups: ParamGroups, betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
        """The torch optimizer. The learning rate and weight decay are set on its groups before each step."""

    @abstractmethod
    def optimizer_state(self, key: str, moments: Moments, step: int) -> dict[str, Any]:
        """The entry of `optimizer.state` for part of a parameter: the live moments under the optimizer's own names."""


class TorchAdamWBackend(TorchBackend):
    """torch's fused AdamW, with 32-bit state."""

    encoding = "fp32"

    def describe(self) -> str:
        return "adamw, 32-bit state"

    def make_optimizer(self, groups: ParamGroups, betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=betas, eps=eps, fused=True)

    def optimizer_state(self, key: str, moments: Moments, step: int) -> dict[str, Any]:
        device = moments.tensors["exp_avg"].device
        return {**moments.tensors, "step": torch.full((), float(step), device=device)}


class HostAdamW8bitBackend(OptimizerBackend):
    """Our own 8-bit AdamW, for state in host memory."""

    encoding = "host8"

    def describe(self) -> str:
        return f"adamw8bit, fused host kernel ({kernel.instruction_set()}, {torch.get_num_threads()} threads)"


class BitsandbytesBackend(TorchBackend):
    """bitsandbytes' 8-bit AdamW, for state on the device."""

    encoding = "bnb8"

    def describe(self) -> str:
        return "adamw8bit, bitsandbytes"

    def make_optimizer(self, groups: ParamGroups, betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(groups, betas=betas, eps=eps)

    def optimizer_state(self, key: str, moments: Moments, step: int) -> dict[str, Any]:
        tensors = moments.tensors
        if moments.encoding == "fp32":
            return {"step": step, "state1": tensors["exp_avg"], "state2": tensors["exp_avg_sq"]}
        state: dict[str, Any] = {"step": step}
        for number, moment in enumerate(ADAM_MOMENTS, start=1):
            codes = tensors[f"{moment}_codes"]
            state[f"state{number}"] = codes
            state[f"absmax{number}"] = tensors[f"{moment}_scales"]
            state[f"qmap{number}"] = quantize_bnb.levels(moment, codes.device)
        return state

    def scratch_tensors(self, *, on_cpu: bool) -> int:
        # It has a fused kernel for GPUs only.
        return 5 if on_cpu else 0


class CameBackend(TorchBackend):
    """CAME, which factors a matrix's second moment into its rows and columns."""

    encoding = "came"
    needs_whole_tensors = True

    _THIRD_BETA = 0.9999

    def describe(self) -> str:
        return "came"

    def make_optimizer(self, groups: ParamGroups, betas: tuple[float, float], eps: float) -> torch.optim.Optimizer:
        try:
            from came_pytorch import CAME
        except ImportError:
            raise UserError("--optimizer.name came needs the `came` extra: pip install came-pytorch") from None
        return CAME(groups, lr=1.0, betas=(*betas, self._THIRD_BETA))

    def optimizer_state(self, key: str, moments: Moments, step: int) -> dict[str, Any]:
        return {**moments.tensors, "step": step}

    def encoding_for(self, shape: Shape) -> Encoding:
        return self.encoding

    def new_moments(self, fragment: Fragment, shape: Shape) -> Moments:
        shapes = self._state_shapes(shape)
        tensors = {name: torch.empty(state_shape, device="meta") for name, state_shape in shapes.items()}
        return Moments(self.encoding, 0, fragment.length, tensors)

    def state_bytes(self, shape: Shape) -> int:
        return _FP32_BYTES * sum(map(math.prod, self._state_shapes(shape).values()))

    def scratch_tensors(self, *, on_cpu: bool) -> int:
        return 4

    @staticmethod
    def _state_shapes(shape: Shape) -> dict[str, Shape]:
        # CAME cannot take a scalar.
        shape = tuple(shape) or (1,)
        if len(shape) == 1:
            return {"exp_avg": shape, "exp_avg_sq": shape}
        rows = shape[:-1]
        columns = shape[:-2] + shape[-1:]
        return {
            "exp_avg": shape,
            "exp_avg_sq_row": rows,
            "exp_avg_sq_col": columns,
            "exp_avg_res_row": rows,
            "exp_avg_res_col": columns,
        }


# For each --optimizer.name: its backend with the state on the device, and with the state offloaded.
_BACKENDS: dict[str, tuple[OptimizerBackend, OptimizerBackend]] = {
    "adamw8bit": (BitsandbytesBackend(), HostAdamW8bitBackend()),
    "adamw": (TorchAdamWBackend(), TorchAdamWBackend()),
    "came": (CameBackend(), CameBackend()),
}


def backend_for(name: str, *, offloaded: bool) -> OptimizerBackend:
    """The backend that --optimizer.name means."""
    on_device, on_host = _BACKENDS[name]
    return on_host if offloaded else on_device
