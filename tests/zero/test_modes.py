"""Networks enter and leave eval mode through `train()`, where a model may swap its kernels."""

import pytest
from torch import nn

from cases import RunLog, train_here
from dstrainer.zero.eval_mode import in_eval_mode
from toy_task import TOY, Toy


class ForwardOnlyInEval(nn.Module):
    """As transformers' kernels are: chosen when the mode is set, and not by the flag."""

    has_backward = True

    def train(self, mode=True):
        self.has_backward = mode
        return super().train(mode)

    def forward(self, hidden):
        return hidden if self.has_backward else hidden.detach()


class SwapsKernels(Toy):
    def build_networks(self, context):
        networks = super().build_networks(context)
        networks["student"].dropout = ForwardOnlyInEval()
        return networks


def test_a_validation_does_not_change_the_gradients_that_follow(tmp_path):
    run = TOY | {"task": "test_modes.SwapsKernels", "max_steps": 3, "checkpoint.enabled": False}
    train_here(run | {"output_dir": tmp_path / "plain"})
    train_here(run | {"output_dir": tmp_path / "validated", "validation.every": 1})
    plain, validated = RunLog(tmp_path / "plain"), RunLog(tmp_path / "validated")
    assert validated.steps_with("val_loss") == [1, 2, 3]
    assert validated.column("grad_norm") == plain.column("grad_norm")


def test_each_module_gets_its_own_mode_back_even_after_an_error():
    kept_in_eval, trained = ForwardOnlyInEval().eval(), ForwardOnlyInEval()
    network = nn.Sequential(kept_in_eval, trained)
    with pytest.raises(KeyError), in_eval_mode([network]):
        assert not (network.training or trained.has_backward)
        raise KeyError
    assert (network.training, kept_in_eval.has_backward, trained.has_backward) == (True, False, True)


def test_a_module_that_a_resting_network_shares_goes_on_training():
    shared, own = ForwardOnlyInEval(), ForwardOnlyInEval()
    with in_eval_mode([nn.Sequential(shared, own), nn.Sequential(shared)], except_for={shared}):
        assert (shared.has_backward, own.has_backward) == (True, False)
    assert shared.has_backward and own.has_backward
