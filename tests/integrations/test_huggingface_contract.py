"""Every internal of transformers, accelerate and torch that `dstrainer.integrations` relies on."""

import inspect

import torch
from accelerate import Accelerator
from transformers import Trainer
from transformers.integrations import deepspeed as integration


def test_trainer_starts_deepspeed_through_its_accelerators_prepare():
    source = inspect.getsource(Trainer)
    assert "self.accelerator.prepare(self.model, self.optimizer)" in source
    assert source.count("self.accelerator = ") == 1
    assert "self.accelerator = " in inspect.getsource(Trainer.create_accelerator_and_postprocess)


def test_trainer_discards_a_given_optimizer():
    assert "trainer.optimizer = None" in inspect.getsource(integration.deepspeed_init)


def test_accelerate_looks_up_deepspeeds_initialize_within_prepare():
    source = inspect.getsource(Accelerator._prepare_deepspeed)
    assert "= deepspeed.initialize\n" in source
    assert 'get("zero_force_ds_cpu_optimizer", True)' in source
    assert "self.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)" in source
    assert "self._prepare_deepspeed(" in inspect.getsource(Accelerator.prepare)


def test_torchs_schedulers_ask_this_whether_the_optimizer_has_stepped():
    assert '"_opt_called"' in inspect.getsource(torch.optim.lr_scheduler.LRScheduler.step)
