"""Awkward inputs for the optimizer kernel, and ways to run and compare it."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from dstrainer.optim import HostAdamW8bit, kernel, quantize
from dstrainer.optim.host_adamw import Hyperparameters

quick = settings(max_examples=120, derandomize=True, database=None, deadline=None)


def _with_outlier(values):
    values[len(values) // 2] = 1e15
    return values


GRADIENTS = {
    "normal": lambda values: values,
    "zeros": torch.zeros_like,
    "constant": torch.ones_like,
    "sparse": lambda values: values * (values.abs() > 2),
    "denormal": lambda values: values * 1e-41,
    "squares underflow": lambda values: values * 1e-21,
    "wide": lambda values: values * torch.logspace(-30, 15, len(values)),
    "outlier": lambda values: _with_outlier(values * 1e-3),
}


def gradient(kind, length, dtype=torch.float32, seed=0):
    values = GRADIENTS[kind](torch.randn(length, generator=torch.Generator().manual_seed(seed)))
    return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def zero_state(length, encoded=True):
    if encoded:
        return {name: torch.zeros(count, dtype=dtype) for name, (dtype, count) in quantize.layout(length).items()}
    return {"exp_avg": torch.zeros(length), "exp_avg_sq": torch.zeros(length)}


def moments(state):
    return quantize.dequantize(state) if "exp_avg_codes" in state else (state["exp_avg"], state["exp_avg_sq"])


def set_gradient(param, grad):
    param.grad_dtype = None
    param.grad = grad


def tensors(optimizer):
    """Every parameter and every tensor of its state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return params + [value for param in params for value in optimizer.state[param].values() if torch.is_tensor(value)]


def assert_same_bits(actual, expected):
    """Two lists of tensors. The processor chooses the payload of a NaN, so any NaN equals any other."""
    for one, other in zip(actual, expected, strict=True):
        assert one.dtype == other.dtype
        one, other = one.detach().flatten(), other.detach().flatten()
        assert torch.equal(one.isnan(), other.isnan())
        assert torch.equal(one[~one.isnan()].view(torch.uint8), other[~other.isnan()].view(torch.uint8))


@contextlib.contextmanager
def using(instruction_set):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(kernel.INSTRUCTION_SET_VARIABLE, instruction_set)
        yield


@dataclass
class Case:
    """One tensor and a gradient for each of its steps."""

    length: int
    kinds: list[str]
    grad_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = None
    encoded: bool = True
    grad_scale: float = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.01
    noise_origin: int = 0

    def start(self):
        # One element into its storage, so aligned for no vector.
        weight = gradient("normal", self.length + 1, seed=99)[1:]
        optimizer = HostAdamW8bit([weight], lr=0.01, betas=self.betas, weight_decay=self.weight_decay)
        optimizer.state[weight] = zero_state(self.length, self.encoded) | {"noise_origin": self.noise_origin}
        outputs = {weight: torch.zeros(self.length, dtype=self.output_dtype)} if self.output_dtype else {}
        return weight, optimizer, outputs

    def gradients(self):
        return [gradient(kind, self.length, self.grad_dtype, seed) for seed, kind in enumerate(self.kinds)]

    def run(self):
        weight, optimizer, outputs = self.start()
        for grad in self.gradients():
            set_gradient(weight, grad)
            optimizer.step(grad_scale=self.grad_scale, outputs=outputs)
        return tensors(optimizer) + list(outputs.values())


cases = st.builds(
    Case,
    length=st.sampled_from([1, 255, 256, 257, 512]) | st.integers(1, 1500),
    kinds=st.lists(st.sampled_from(list(GRADIENTS)), min_size=1, max_size=4),
    grad_dtype=st.sampled_from(list(kernel.FORMATS)),
    output_dtype=st.sampled_from([None, torch.bfloat16, torch.float16]),
    encoded=st.sampled_from([True, True, True, False]),
    grad_scale=st.sampled_from([1.0, 0.37, 2.0**-16]),
    betas=st.sampled_from([(0.9, 0.999), (0.9, 0.95), (0.0, 0.99), (0.99, 0.9999)]),
    weight_decay=st.sampled_from([0.0, 0.1]),
    noise_origin=st.integers(0, 2**63 - 1),
)


def hard_to_round():
    """Every bf16 and fp16 value, every tie between two of them, and the floats on either side of those."""
    patterns = torch.arange(2**16, dtype=torch.int32)
    halves = patterns.short().view(torch.float16).float()
    centres = torch.cat([halves, (halves + halves.roll(1)) / 2, torch.tensor([65520.0, -65520.0])]).view(torch.int32)
    centres = torch.cat([centres, patterns << 16, patterns << 16 | 0x8000])
    return torch.cat([centres - 1, centres, centres + 1]).view(torch.float32)


def assert_converts_like_torch(dtype):
    weight = hard_to_round()
    weight.grad, output, expected = torch.zeros_like(weight), torch.empty_like(weight, dtype=dtype), weight.to(dtype)
    HostAdamW8bit([weight], lr=0).step(outputs={weight: output})
    assert_same_bits([output], [expected])

    every_value = torch.arange(2**16).short().view(dtype)
    optimizers = [HostAdamW8bit([torch.zeros(2**16)]) for _ in range(2)]
    for optimizer, grad in zip(optimizers, [every_value, every_value.float()], strict=True):
        set_gradient(optimizer.param_groups[0]["params"][0], grad)
        optimizer.step()
    assert_same_bits(*map(tensors, optimizers))


def ties_away(values):
    """The nearest bf16 values, found by comparing distances."""
    toward_zero = (values.view(torch.int32) & ~0xFFFF).view(torch.float32)
    away = (toward_zero.view(torch.int32) + 0x10000).view(torch.float32)
    is_nearer = (away.double() - values).abs() <= (toward_zero.double() - values).abs()
    return torch.where(is_nearer, away, toward_zero).bfloat16()


def assert_split_weights_step_as_whole_ones(length, *, encoded):
    """The new high halves go over the old ones in one step, and over the gradient in the other."""
    # An eighth of these are ties, and stay so where the gradient is zero.
    whole = gradient("normal", length, seed=7).half().float()
    high = ties_away(whole)
    low = (whole.view(torch.int32) - high.float().view(torch.int32)).short()
    states = [zero_state(length, encoded) for _ in range(2)]
    settings = Hyperparameters(lr=0.01, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0.0, maximize=False)

    def segment(step, *tensors, **more):
        formats = {"grad_format": kernel.FORMATS[torch.bfloat16], "output_format": kernel.BF16_TIES_AWAY}
        pointers = [tensor.data_ptr() for tensor in tensors]
        coefficients = settings.coefficients(step, 0.5)
        return kernel.Segment(*pointers, length=length, step=step, coefficients=coefficients, **formats, **more)

    for step in (1, 2):
        grad = gradient("sparse", length, torch.bfloat16, step)
        rounded = torch.empty_like(grad)
        kernel.adamw([segment(step, whole, grad, rounded, *states[0].values())])
        output = high if step == 1 else grad
        kernel.adamw([segment(step, high, grad, output, *states[1].values(), low=low.data_ptr())])
        joined = (output.float().view(torch.int32) + low).view(torch.float32)
        assert_same_bits([joined, output, rounded], [whole, ties_away(whole), ties_away(whole)])
        assert_same_bits(states[1].values(), states[0].values())
    assert length < 100 or not torch.equal(rounded, whole.bfloat16())
