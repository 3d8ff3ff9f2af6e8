"""Ways in which code that does not know of the overlapped update or of split masters could meet them."""

from functools import partial

import pytest
import torch
from torch import nn

from cases import RunLog, assert_same_bits, callback, train_here, train_on_ranks
from dstrainer import Callback, TrainingError, UserError
from dstrainer.update.weight_gate import WeightGate, touch_parameters_before_forward
from toy_task import TOY, Toy


def reads_memory(graph, example_inputs):
    """A compiler whose code, like inductor's kernels, takes no notice of a tensor's class."""

    def run(*inputs):
        with torch._C.DisableTorchFunctionSubclass():
            return graph(*inputs)

    return run


compiled = partial(torch.compile, backend=reads_memory)


def with_compiled_forward(block):
    block.forward = compiled(block.forward)
    return block, block


def within_a_compiled_function(block):
    return block, compiled(lambda inputs: block(inputs))


def as_compiled_module(block):
    return (compiled(block),) * 2


def as_script(block):
    return (torch.jit.script(block),) * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("wrap", [with_compiled_forward, within_a_compiled_function, as_compiled_module, as_script])
@torch.no_grad()
def test_compiled_code_waits_for_its_weights_and_is_not_compiled_again(wrap):
    torch.compiler.reset()
    # Not Linear, whose function an earlier ZeRO-3 run in this process may have replaced.
    block = nn.Sequential(nn.PReLU(), nn.PReLU())
    weights = dict(block.named_parameters())
    memory = {key: weight.data for key, weight in weights.items()}
    module, call = wrap(block)
    touch_parameters_before_forward(module)
    call(-torch.ones(1))
    # An update that writes a weight only once it is waited for.
    WeightGate(weights, lambda key: memory[key].fill_(3)).close(weights)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert call(-torch.ones(1)).item() == -9


class Consulting(Toy, Callback):
    """Computes with the EMA weights in every micro-batch, as self-distillation does."""

    def callbacks(self):
        return [self]

    def on_start(self, trainer):
        self.trainer = trainer

    def loss(self, networks, batch):
        with self.trainer.ema_weights(), torch.no_grad():
            super().loss(networks, batch)
        return super().loss(networks, batch)


def test_ema_weights_between_micro_batches_leave_the_gradient_alone(tmp_path):
    options = TOY | {"precision": "bf16", "deepspeed": "zero2_offload", "max_steps": 2, "ema.decay": 0.9}
    train_here(options | {"output_dir": tmp_path / "plain"})
    train_here(options | {"output_dir": tmp_path / "swapped", "task": f"{__name__}.Consulting"})
    assert_same_bits(RunLog(tmp_path / "swapped").weights(), RunLog(tmp_path / "plain").weights())


class Rebinding(Callback):
    def on_step_end(self, trainer, metrics):
        for parameter in trainer.networks["student"].parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.clone()


def test_weights_that_a_callback_has_rebound_go_on_training(tmp_path):
    options = TOY | {"precision": "bf16", "deepspeed": "zero2_offload", "max_steps": 3}
    train_here(options | {"output_dir": tmp_path / "plain"})
    train_here(options | {"output_dir": tmp_path / "rebound"}, Rebinding())
    assert RunLog(tmp_path / "rebound").column("loss") == RunLog(tmp_path / "plain").column("loss")


class Differentiating(Callback):
    def on_step_end(self, trainer, metrics):
        if trainer.step == 2:
            with trainer.ema_weights():
                sum(weight.sum() for weight in trainer.networks["student"].parameters()).backward()


def test_a_backward_pass_through_the_ema_weights_is_refused_and_spares_the_masters(tmp_path):
    options = TOY | {"precision": "bf16", "deepspeed": "zero2_offload", "max_steps": 3, "ema.decay": 0.9}
    train_here(options | {"output_dir": tmp_path / "plain"})
    with pytest.raises(UserError, match=r"inside ema_weights\(\)"):
        train_here(options | {"output_dir": tmp_path / "ended"}, Differentiating())
    assert RunLog(tmp_path / "ended").checkpoints == [2]
    train_here(options | {"output_dir": tmp_path / "ended"})
    assert_same_bits(RunLog(tmp_path / "ended").weights(), RunLog(tmp_path / "plain").weights())


def test_a_failed_update_is_reported_once(tmp_path):
    options = TOY | {"max_steps": 4, "checkpoint.every": 2, "offload_dir": tmp_path, "output_dir": tmp_path / "run"}
    with pytest.raises(TrainingError, match="Writing the optimizer's state"):
        train_here(options | {"callbacks": [callback("offload_probes.FailingDrive", call="pwritev", step=1)]})
    assert RunLog(tmp_path / "run").text.count("Writing the optimizer's state") == 1


def test_the_save_after_an_error_outwaits_one_ranks_slow_update(tmp_path):
    options = TOY | {
        "max_steps": 3,
        "offload_dir": tmp_path,
        "output_dir": tmp_path / "run",
        "deepspeed": "zero3_offload",
    }
    outcomes = train_on_ranks(2, [options | {"callbacks": [callback("late_update.FailsMeanwhile")]}], tmp_path)
    assert outcomes == ["UserError: a callback has failed"]
    assert RunLog(tmp_path / "run").checkpoints == [1]
