"""The kernel's arithmetic, on every instruction set that this processor has."""

import math
import sys

import pytest
import torch
from hypothesis import given

import launching
from dstrainer.errors import UserError
from dstrainer.optim import HostAdamW8bit, kernel, quantize
from kernel_cases import (
    assert_converts_like_torch,
    assert_same_bits,
    cases,
    gradient,
    moments,
    quick,
    set_gradient,
    tensors,
    using,
    zero_state,
)

INSTRUCTION_SETS = kernel.available_instruction_sets()


@pytest.fixture(params=INSTRUCTION_SETS)
def every_instruction_set(request):
    with using(request.param):
        yield


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


def torch_step(case, weight, state, grad):
    """One step of torch's AdamW from the same state. Returns the new weight and moments."""
    weight = weight.clone()
    reference = torch.optim.AdamW([weight], lr=0.01, betas=case.betas, weight_decay=case.weight_decay)
    first, second = (moment.clone() for moment in moments(state))
    reference.state[weight] = {
        "step": torch.tensor(float(state.get("step", 0))),
        "exp_avg": first,
        "exp_avg_sq": second,
    }
    weight.grad = grad.float() * case.grad_scale
    reference.step()
    return weight, first, second


def assert_stored_within_one_code(state, first, second, first_slack):
    stored_first, stored_second = moments(state)
    first_step = second_step = 0
    if "exp_avg_codes" in state:
        block = torch.arange(len(first)) // 256
        first_step = 1.42 * stored_second.sqrt() * state["exp_avg_scales"][block].clamp(min=127 * 2.0**-48)
        shift = state["exp_avg_sq_scales"].view(torch.int32)[block] & 31
        second_step = second * 2.0 ** (shift - 23) + 2.0**-120
        assert (stored_second[stored_first != 0] > 0).all()
        # The scales waste none of the codes' range.
        assert state["exp_avg_codes"].int().abs().max() == (127 if state["exp_avg_scales"].any() else 0)
        assert (
            shift <= (quantize.quantize(first, second)["exp_avg_sq_scales"].view(torch.int32)[block] & 31) + 1
        ).all()
    assert ((stored_first - first).abs() <= first_step + first_slack).all()
    assert ((stored_second - second).abs() <= second_step + 1e-6 * second + 1e-44).all()


@quick
@given(cases)
def test_each_step_is_torchs_step_from_the_same_state(case):
    weight, optimizer, outputs = case.start()
    for grad in case.gradients():
        before = weight.clone()
        state = optimizer.state[weight]
        expected, first, second = torch_step(case, weight, state, grad)
        first_slack = 1e-6 * (moments(state)[0].abs() + grad.float().abs() * case.grad_scale) + 1e-44
        set_gradient(weight, grad.clone())
        optimizer.step(grad_scale=case.grad_scale, outputs=outputs)

        assert ((weight - expected).abs() <= 3e-7 * before.abs() + 1e-5 * (expected - before).abs() + 1e-7).all()
        assert_stored_within_one_code(optimizer.state[weight], first, second, first_slack)
        assert_same_bits([weight.grad], [grad])
        assert_same_bits(outputs.values(), [weight.to(output.dtype) for output in outputs.values()])


@pytest.mark.skipif(len(INSTRUCTION_SETS) < 2, reason="this processor runs only the portable kernel")
@quick
@given(cases)
def test_all_instruction_sets_give_the_same_bits(case):
    with using("portable"):
        expected = case.run()
    for name in INSTRUCTION_SETS[1:]:
        with using(name):
            assert_same_bits(case.run(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_are_converted_like_torch(every_instruction_set, dtype):
    assert_converts_like_torch(dtype)


@pytest.mark.parametrize("dtype", kernel.FORMATS)
@pytest.mark.parametrize("length", [0, 1, 256, 200_003])
def test_a_sum_of_squares_is_fp64s_on_any_instruction_set_and_threads(restore_threads, dtype, length):
    values = (torch.randn(length, generator=torch.Generator().manual_seed(length)) * 3).exp().clamp(max=6e4).to(dtype)
    sums = set()
    for name in INSTRUCTION_SETS:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            with using(name):
                sums.add(kernel.sum_of_squares(values))
    assert list(sums) == [pytest.approx(values.double().square().sum().item(), rel=1e-13)]


@pytest.mark.parametrize("dtype", kernel.FORMATS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("place", [0, -1])
def test_a_sum_of_squares_shows_a_non_finite_value(every_instruction_set, dtype, value, place):
    values = torch.ones(70_001, dtype=dtype)
    values[place] = value
    assert not math.isfinite(kernel.sum_of_squares(values))


def test_threads_and_denormal_flushing_change_no_bit(restore_threads):
    def run(threads, flush):
        weights = [torch.zeros(length) for length in (3, 200_001, 0, 4096, 300, 150_000, *[257] * 300)]
        for seed, weight in enumerate(weights):
            weight.grad = gradient("wide" if seed % 2 else "denormal", len(weight), seed=seed)
        optimizer = HostAdamW8bit(weights)
        torch.set_num_threads(threads)
        flushing = torch.set_flush_denormal(flush) and flush
        for _ in range(2):
            optimizer.step()
        assert (torch.tensor([1, 1], dtype=torch.int32).view(torch.float32) * 2).view(torch.int32).any() != flushing
        torch.set_flush_denormal(False)
        assert all(weight.any() for weight in weights if len(weight))
        return tensors(optimizer)

    expected = run(1, flush=False)
    for threads, flush in [(2, False), (3, False), (7, False), (2, True)]:
        assert_same_bits(run(threads, flush), expected)


@pytest.mark.parametrize("origin", [0, 12345, 2**32 - 300, 2**63 - 5000])
def test_pieces_with_shifted_origins_give_the_bits_of_the_whole(every_instruction_set, origin):
    def run(cuts, origin):
        flat = torch.zeros(cuts[-1])
        state = zero_state(cuts[-1])
        pieces = flat.tensor_split(cuts[1:-1])
        optimizer = HostAdamW8bit([{"params": [piece]} for piece in pieces])
        for piece, start in zip(pieces, cuts, strict=False):
            optimizer.state[piece] = {"step": 0, "noise_origin": origin + start} | {
                name: state[name][start // 256 if name.endswith("scales") else start :][:count]
                for name, (_, count) in quantize.layout(len(piece)).items()
            }
        for seed in range(3):
            for piece, grad in zip(
                pieces, gradient("normal", len(flat), seed=seed).tensor_split(cuts[1:-1]), strict=True
            ):
                piece.grad = grad
            optimizer.step()
        return [flat, *state.values()]

    whole = run([0, 1793], origin)
    assert_same_bits(run([0, 256, 1024, 1792, 1793], origin), whole)
    assert not torch.equal(run([0, 1793], origin + 1)[0], whole[0])


def test_moments_decay_where_rounding_to_nearest_would_stall():
    weight = torch.zeros(2**15)
    optimizer = HostAdamW8bit([weight], betas=(0.999, 0.9999))
    first = torch.full_like(weight, 0.1)
    second = torch.ones_like(weight)
    first[::256], second[1::256] = 1, 2.0**24  # These make the codes far coarser than one step's decay.
    optimizer.state[weight] = quantize.quantize(first, second) | {"step": 10_000}
    first, second = moments(optimizer.state[weight])
    weight.grad = torch.zeros_like(weight)
    weight.grad[::256] = 1
    for _ in range(500):
        optimizer.step()
    decayed_first, decayed_second = (moment.view(-1, 256)[:, 2:].mean() for moment in moments(optimizer.state[weight]))
    # Within a third of a code, of which the first moments began with 13.
    assert float(decayed_first / first[2]) == pytest.approx(0.999**500, abs=1 / 39)
    assert float(decayed_second / second[2]) == pytest.approx(0.9999**500, rel=0.002)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 3e38])
def test_a_non_finite_or_overflowing_gradient_harms_only_its_own_weight(every_instruction_set, value):
    ours = torch.zeros(4096)
    theirs = torch.zeros(4096)
    optimizers = [HostAdamW8bit([ours]), torch.optim.AdamW([theirs])]
    for seed in range(5):
        ours.grad = theirs.grad = gradient("normal", 4096, seed=seed)
        if seed == 0:
            ours.grad[7] = value
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3, equal_nan=True)
    assert all(moment.isfinite().all() for moment in moments(optimizers[0].state[ours]))


def test_idle_moments_decay_without_ever_being_denormal():
    weight = torch.zeros(4096)
    optimizer = HostAdamW8bit([weight], betas=(0.5, 0.7))
    weight.grad = gradient("normal", 4096)
    for _ in range(300):
        optimizer.step()
        weight.grad.zero_()
        first, second = moments(optimizer.state[weight])
        assert ((first == 0) | (first.abs() >= torch.finfo().tiny)).all()
    assert not first.any()
    assert (second == 2.0**-120).all()


@pytest.mark.parametrize("encoded", [True, False])
def test_nothing_is_written_beyond_the_tensors(every_instruction_set, encoded):
    fenced = []

    def fence(tensor):
        fenced.append(torch.nn.functional.pad(tensor, (257, 257), value=77))
        return fenced[-1][257:-257]

    for length in (1, 15, 255, 256, 257, 600):
        weight = fence(torch.zeros(length))
        weight.grad = fence(torch.ones(length))
        optimizer = HostAdamW8bit([weight])
        optimizer.state[weight] = {name: fence(tensor) for name, tensor in zero_state(length, encoded).items()}
        optimizer.step(outputs={weight: fence(weight.bfloat16())})
        assert (weight < 0).all()
    assert all((tensor[:257] == 77).all() and (tensor[-257:] == 77).all() for tensor in fenced)


@pytest.mark.parametrize("length", [700, 5000])
def test_the_output_may_be_the_gradient(every_instruction_set, length):
    apart = torch.zeros(length)
    shared = torch.zeros(length)
    set_gradient(apart, gradient("normal", length, torch.bfloat16))
    set_gradient(shared, apart.grad.clone())
    HostAdamW8bit([apart]).step()
    HostAdamW8bit([shared]).step(outputs={shared: shared.grad})
    assert_same_bits([shared, shared.grad], [apart, apart.bfloat16()])


MEMORY_PROBE = """
import re, sys, torch
from pathlib import Path
from dstrainer.optim import HostAdamW8bit

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

def growth(length):
    weight, output = torch.ones(length), torch.ones(length, dtype=torch.bfloat16)
    weight.grad_dtype, weight.grad = None, torch.ones(length, dtype=torch.float16)
    optimizer, before = HostAdamW8bit([weight]), peak()
    for _ in range(2):
        optimizer.step(grad_scale=0.5, outputs={weight: output})
    return (peak() - before) / length

growth(5000)
print("deepspeed" in sys.modules, growth(30_000_001))
"""


def test_a_step_takes_no_memory_but_the_state_and_imports_no_deepspeed():
    result = launching.run([sys.executable, "-c", MEMORY_PROBE], timeout=120)
    assert result.returncode == 0, result.stdout
    imported_deepspeed, bytes_a_parameter = result.stdout.split()[-2:]
    assert imported_deepspeed == "False"
    assert 1.9 < float(bytes_a_parameter) <= 2.1


def test_the_instruction_set_is_the_fastest_unless_forced(monkeypatch):
    monkeypatch.delenv(kernel.INSTRUCTION_SET_VARIABLE, raising=False)
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), INSTRUCTION_SETS[-1])
    assert kernel.instruction_set() == expected
    with using("portable"):
        assert kernel.instruction_set() == "portable"
    for name in ("sse9", "avx2" if "neon" in INSTRUCTION_SETS else "neon"):
        with using(name), pytest.raises(UserError, match=f"DSTRAINER_INSTRUCTION_SET is '{name}'.*portable"):
            HostAdamW8bit([torch.zeros(1)])


@pytest.mark.parametrize(
    ("constant", "value", "message"),
    [
        ("_LIBRARY", "dstrainer.optim._absent", "is missing"),
        ("_LIBRARY", "dstrainer.optim.kernel", "does not load"),
        ("_INTERFACE_VERSION", -1, "another version"),
    ],
)
def test_a_missing_broken_or_stale_library_is_reported(monkeypatch, constant, value, message):
    monkeypatch.setattr(kernel, constant, value)
    kernel._library.cache_clear()
    with pytest.raises(UserError, match=f"{message}.*pip install"):
        HostAdamW8bit([torch.zeros(1)])
