"""The 8-bit encoding that checkpoints hold."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dstrainer.errors import UserError
from dstrainer.optim.quantize import dequantize, quantize
from kernel_cases import GRADIENTS, assert_same_bits, gradient, quick, zero_state


@st.composite
def adam_moments(draw):
    length = draw(st.integers(1, 900))
    first = torch.zeros(length)
    second = torch.zeros(length)
    for seed, kind in enumerate(draw(st.lists(st.sampled_from(list(GRADIENTS)), min_size=1, max_size=3))):
        grad = gradient(kind, length, seed=seed)
        first = first.lerp(grad, 0.1)
        second = second.lerp(grad * grad, 0.001)
    return first, second


def test_the_example_in_the_manual_decodes_as_it_always_has():
    first, second = dequantize(
        {
            "exp_avg_codes": torch.tensor([0, 127, -64, 1], dtype=torch.int8),
            "exp_avg_sq_codes": torch.tensor([0, 1, 2, 255], dtype=torch.uint8),
            "exp_avg_scales": torch.tensor([2.0**-7]),
            "exp_avg_sq_scales": torch.tensor([0x3580_0014], dtype=torch.int32).view(torch.float32),
        }
    )
    assert first.tolist() == [0, 127 * 2.0**-17, -64 * 2.0**-17, 2.0**-1]
    assert second.tolist() == [0, 2.0**-20, 1.125 * 2.0**-20, 1.75 * 2.0**11]


@pytest.mark.parametrize("length", [0, 1, 256, 300])
def test_zero_state_is_zero_moments(length):
    zeros = torch.zeros(length)
    assert_same_bits(dequantize(zero_state(length)), [zeros, zeros])
    assert_same_bits(quantize(zeros, -zeros).values(), zero_state(length).values())


@quick
@given(adam_moments())
def test_rounding_is_to_nearest_and_happens_once(moments):
    first, second = moments
    state = quantize(first, second)
    stored_first, stored_second = dequantize(state)

    block = torch.arange(len(first)) // 256
    shift = state["exp_avg_sq_scales"].view(torch.int32)[block] & 31
    assert ((stored_second - second).abs() <= second * 2.0 ** (shift - 24) + 2.0**-120).all()
    half_a_code = torch.where(state["exp_avg_scales"] > 0, state["exp_avg_scales"] / 2, 127 * 2.0**-48)[block]
    assert ((stored_first - first).abs() <= 1.42 * half_a_code * stored_second.sqrt()).all()
    assert torch.equal(stored_second == 0, (first == 0) & (second == 0))
    assert_same_bits(dequantize(quantize(stored_first, stored_second)), [stored_first, stored_second])


@pytest.mark.parametrize(("octaves", "error"), [(1, 0.004), (7, 0.016), (31, 0.063), (240, 0.5)])
def test_the_second_moment_is_as_precise_as_its_range_allows(octaves, error):
    second = torch.logspace(-octaves / 2, octaves / 2, 256, base=2)
    assert (dequantize(quantize(torch.zeros(256), second))[1] / second - 1).abs().max() <= error


def test_the_neighbours_of_a_huge_outlier_keep_their_step():
    grad = gradient("outlier", 256)
    first, second = dequantize(quantize(0.1 * grad, 0.01 * grad * grad))
    # The coarsest grid holds powers of two: a second moment may lose a third, and its step gain 22%.
    torch.testing.assert_close(first / second.sqrt(), grad.sign(), rtol=0.24, atol=0)


def test_a_first_moment_never_has_a_second_of_zero():
    first, second = dequantize(quantize(torch.tensor([1e-20, 1e-18, 0.0]), torch.tensor([0.0, 1e-44, 0.0])))
    assert (first != 0).tolist() == (second != 0).tolist() == [True, True, False]


def test_an_overflowed_second_moment_keeps_its_weight_still():
    first, second = dequantize(quantize(torch.tensor([1e30, 1.0]), torch.tensor([float("inf"), 1.0])))
    assert (first.tolist(), second.tolist()) == ([0, pytest.approx(1)], [2.0**127, 1])


@pytest.mark.parametrize(("first", "second"), [(float("nan"), 1), (float("inf"), 1), (1, float("nan")), (1, -1)])
def test_moments_that_adam_cannot_have_are_refused(first, second):
    with pytest.raises(UserError, match="cannot go on from"):
        quantize(torch.tensor([first, 1.0]), torch.tensor([second, 1.0]))


def test_tensors_that_do_not_belong_together_are_refused():
    with pytest.raises(UserError, match="3 elements and exp_avg_sq 4"):
        quantize(torch.zeros(3), torch.zeros(4))
    for wrong in (torch.zeros(1), torch.zeros(2, dtype=torch.bfloat16)):
        with pytest.raises(UserError, match="exp_avg_sq_scales has"):
            dequantize(zero_state(300) | {"exp_avg_sq_scales": wrong})
