"""The kernel on processors that this machine is not, under qemu-user. It must give the bits that it gives here."""

import ctypes
import io
import itertools
import runpy
import shutil
import subprocess

import pytest
import torch

from dstrainer.optim import HostAdamW8bit, kernel
from kernel_cases import (
    GRADIENTS,
    Case,
    assert_converts_like_torch,
    assert_same_bits,
    assert_split_weights_step_as_whole_ones,
    set_gradient,
    tensors,
)
from launching import CHECKOUT, SUPPORT

PROCESSORS = {
    "neon": ("aarch64", "cortex-a53"),
    "avx2": ("x86_64", "Haswell-noTSX"),
    "portable": ("x86_64", "Nehalem"),
}


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    return tmp_path_factory.mktemp("drivers")


@pytest.fixture(params=PROCESSORS)
def emulated_adamw(request, drivers):
    """A stand-in for `kernel.adamw` that runs the kernel, built as setup.py builds it, on another processor."""
    architecture, processor = PROCESSORS[request.param]
    compiler = f"{architecture}-linux-gnu-g++"
    emulator = f"qemu-{architecture}"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        pytest.skip(f"needs {compiler} and {emulator}")
    if not (drivers / architecture).exists():
        build_driver(compiler, drivers / architecture)
    return lambda segments: emulate([emulator, "-cpu", processor, drivers / architecture], request.param, segments)


def build_driver(compiler, path):
    extension = runpy.run_path(str(CHECKOUT / "setup.py"))["KERNEL"]
    sources = CHECKOUT / "dstrainer/optim/csrc"
    flags = [*extension.extra_compile_args, "-Wall", "-static", f"-I{sources}"]
    command = [compiler, *flags, SUPPORT / "kernel_driver.cpp", *sources.glob("*.cpp"), "-o", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def memory_of(segment):
    """The address and size of each of the segment's tensors."""
    moment, scales = (1, 4 * -(-segment.length // 256)) if segment.exp_avg_scales else (4, 0)
    widths = {0: 0, kernel.BF16_TIES_AWAY: 2} | {number: dtype.itemsize for dtype, number in kernel.FORMATS.items()}
    weight, low = (2, 2) if segment.low else (4, 0)
    sizes = [width * segment.length for width in (weight, widths[segment.grad_format], widths[segment.output_format])]
    sizes += [moment * segment.length] * 2 + [scales] * 2 + [low * segment.length]
    return [(getattr(segment, name), size) for (name, _), size in zip(segment._fields_, sizes, strict=False)]


def emulate(command, instruction_set, segments):
    request = io.BytesIO()
    for segment in segments:
        request.write(segment)
        for address, size in memory_of(segment):
            request.write(size.to_bytes(8, "little") + ctypes.string_at(address, size))
    result = subprocess.run(command, input=request.getvalue(), capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert kernel._INSTRUCTION_SETS[int(result.stderr.split()[-1])] == instruction_set
    reply = io.BytesIO(result.stdout)
    for address, size in itertools.chain.from_iterable(map(memory_of, segments)):
        ctypes.memmove(address, reply.read(size), size)


def run_many_cases_at_once():
    kinds = list(GRADIENTS)
    options = itertools.product(range(len(kinds)), kernel.FORMATS, [None, torch.bfloat16, torch.float16], [True, False])
    cases = [
        Case(1 + 7 * number, (kinds * 2)[first : first + 3], *formats, noise_origin=number << 25)
        for number, (first, *formats) in enumerate(options)
    ]
    weights, starts, outputs = zip(*(case.start() for case in cases), strict=True)
    outputs = {weight: output for mapping in outputs for weight, output in mapping.items()}
    optimizer = HostAdamW8bit(weights)
    for start in starts:
        optimizer.state.update(start.state)
    for grads in zip(*(case.gradients() for case in cases), strict=True):
        for weight, grad in zip(weights, grads, strict=True):
            set_gradient(weight, grad)
        optimizer.step(grad_scale=0.37, outputs=outputs)
    return tensors(optimizer) + list(outputs.values())


def test_another_processor_chooses_its_instruction_set_and_gives_the_same_bits(emulated_adamw, monkeypatch):
    expected = run_many_cases_at_once()
    monkeypatch.setattr(kernel, "adamw", emulated_adamw)
    assert_same_bits(run_many_cases_at_once(), expected)
    assert_split_weights_step_as_whole_ones(1000, encoded=True)
    assert_split_weights_step_as_whole_ones(300, encoded=False)


@pytest.mark.parametrize("emulated_adamw", ["neon"], indirect=True)
def test_neon_converts_16_bit_values_like_torch(emulated_adamw, monkeypatch):
    monkeypatch.setattr(kernel, "adamw", emulated_adamw)
    for dtype in (torch.bfloat16, torch.float16):
        assert_converts_like_torch(dtype)
