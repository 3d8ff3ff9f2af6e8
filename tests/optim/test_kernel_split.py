"""Masters in two 16-bit halves are exact, in the kernel and outside it."""

import pytest
import torch

from dstrainer.optim import kernel
from dstrainer.tensors.split import Halves, high_half, low_half
from kernel_cases import assert_same_bits, assert_split_weights_step_as_whole_ones, hard_to_round, ties_away, using


@pytest.mark.parametrize("instruction_set", kernel.available_instruction_sets())
@pytest.mark.parametrize("length", [1, 255, 256, 70_001])
@pytest.mark.parametrize("encoded", [True, False])
def test_the_kernel_steps_halves_as_it_steps_whole_masters(instruction_set, length, encoded):
    with using(instruction_set):
        assert_split_weights_step_as_whole_ones(length, encoded=encoded)


def test_every_hard_value_comes_back_from_its_halves():
    values = hard_to_round()
    joined = Halves(high_half(values), low_half(values)).joined()
    assert torch.equal(joined.view(torch.int32), values.view(torch.int32))
    finite = values[values.abs() < torch.finfo(torch.bfloat16).max]
    assert_same_bits([high_half(finite)], [ties_away(finite)])
