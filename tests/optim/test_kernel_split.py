"""Masters in two 16-bit halves are exact, in the kernel and outside it."""

import pytest
import torch

from cases import RunLog, train_here
from dstrainer import Callback
from dstrainer.optim import kernel
from dstrainer.optim.host_adamw import Hyperparameters
from dstrainer.tensors.split import Halves, SplitMasters, high_half, low_half
from dstrainer.tensors.values import InMemory
from kernel_cases import assert_same_bits, assert_split_weights_step_as_whole_ones, hard_to_round, ties_away, using
from toy_task import TOY


@pytest.mark.parametrize("instruction_set", kernel.available_instruction_sets())
@pytest.mark.parametrize("length", [1, 255, 256, 70_001])
@pytest.mark.parametrize("encoded", [True, False])
def test_the_kernel_steps_halves_as_it_steps_whole_masters(instruction_set, length, encoded):
    with using(instruction_set):
        assert_split_weights_step_as_whole_ones(length, encoded=encoded)


def test_every_hard_value_comes_back_from_its_halves():
    values = hard_to_round()
    values = values[~values.isnan()]
    joined = Halves(high_half(values), low_half(values)).joined()
    assert torch.equal(joined.view(torch.int32), values.view(torch.int32))
    finite = values[values.abs() < torch.finfo(torch.bfloat16).max]
    assert_same_bits([high_half(finite)], [ties_away(finite)])


def test_a_nan_of_any_payload_stays_one():
    masters = SplitMasters(torch.zeros(2, dtype=torch.bfloat16), InMemory(torch.zeros(2, dtype=torch.int16)))
    masters.write(0, torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32))
    assert masters.weight.isnan().all() and masters.read(0, 2).isnan().all()


def test_a_weight_that_a_callback_prunes_leaves_a_sound_master(tmp_path):
    class Prunes(Callback):
        def on_step_end(self, trainer, metrics):
            trainer.networks["student"].third.weight.data[:4] *= 0

    train_here(TOY | {"precision": "bf16", "max_steps": 3, "output_dir": tmp_path}, Prunes())
    weights = RunLog(tmp_path).weights()["third.weight"]
    assert weights[:4].abs().max() < 1e-38 < weights[4:].abs().min()


@pytest.mark.parametrize("instruction_set", kernel.available_instruction_sets())
def test_the_kernel_steps_a_pruned_weight_from_zero(instruction_set):
    high = torch.tensor([0.0, -0.0], dtype=torch.bfloat16)
    low = torch.full((2,), -5, dtype=torch.int16)
    tensors = [high, torch.ones(2), high, torch.zeros(2), torch.zeros(2)]
    coefficients = Hyperparameters(0.5, 0.9, 0.99, 1e-8, 0.0, maximize=False).coefficients(1, 1.0)
    fields = {"length": 2, "grad_format": kernel.FORMATS[torch.float32], "output_format": kernel.BF16_TIES_AWAY}
    pointers = [tensor.data_ptr() for tensor in tensors]
    with using(instruction_set):
        kernel.adamw([kernel.Segment(*pointers, low=low.data_ptr(), coefficients=coefficients, **fields)])
    assert high.tolist() == [-0.5, -0.5]
