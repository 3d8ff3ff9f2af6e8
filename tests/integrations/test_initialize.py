"""What `dstrainer.integrations` takes and refuses, on one rank in this process."""

import inspect
import json
import os
import shutil
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import deepspeed
import pytest
import torch
import transformers

from cases import assert_same_bits
from dstrainer import UserError
from dstrainer.integrations import initialize, use_lean_offload
from dstrainer.optim import HostAdamW8bit
from dstrainer.zero.accelerator import join_job
from odd_model import OddModel, batch, parameter_groups
from script_runs import forget_accelerate
from tiny_models import tiny_llama

ZERO2 = {"stage": 2, "reduce_bucket_size": 5000}
CONFIG = {"train_batch_size": 6, "zero_optimization": ZERO2}


@pytest.fixture(autouse=True)
def process_group():
    join_job()


@pytest.fixture
def no_accelerate_state():
    # TrainingArguments leaves its DeepSpeed settings in the environment.
    with mock.patch.dict(os.environ):
        yield
    forget_accelerate()


def start(kind=torch.optim.AdamW, config=CONFIG, without=None, **options):
    model = OddModel()
    engine, *_ = initialize(model=model, optimizer=kind(parameter_groups(model, without), **options), config=config)
    return engine


def train(engine, steps=range(2)):
    for step in steps:
        engine.backward(engine(batch(step)))
        engine.step()
    return {name: parameter.detach().clone() for name, parameter in engine.module.named_parameters()}


def test_the_signature_is_deepspeeds():
    def defaults(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert defaults(initialize) == defaults(deepspeed.initialize)


def test_the_results_are_deepspeeds_and_the_callers_config_stays_as_it_was(tmp_path):
    config = CONFIG | {"optimizer": {"type": "Adam", "params": {"lr": 0.25}}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    arguments = Namespace(deepspeed_config=str(tmp_path / "ds.json"), local_rank=0)
    engine, optimizer, loader, scheduler = initialize(arguments, OddModel(), training_data=list(batch(0)))
    assert type(engine) is deepspeed.DeepSpeedEngine and optimizer is engine.optimizer and scheduler is None
    assert loader.batch_size == 6 and engine.get_lr() == [0.25] and engine.gradient_clipping() == 1
    start()
    assert ZERO2 == {"stage": 2, "reduce_bucket_size": 5000}


def test_an_engine_without_an_optimizer_is_deepspeeds_own():
    engine, optimizer, _, _ = initialize(model=OddModel(), config={"train_batch_size": 1})
    assert optimizer is None and "backward" not in vars(engine)


def test_a_rate_or_a_threshold_that_the_script_sets_counts():
    engine = start(weight_decay=0.0)
    before = train(engine, [])
    engine.optimizer.param_groups[0]["lr"] = 0.0
    after = train(engine, [0])
    assert torch.equal(after["up.weight"], before["up.weight"]) and not torch.equal(after["up.bias"], before["up.bias"])
    engine = start(config=CONFIG | {"gradient_clipping": 0.0})
    engine.optimizer.clip_grad = 1e-12
    torch.testing.assert_close(train(engine, [0])["up.bias"], before["up.bias"], rtol=0, atol=1e-6)


def test_a_parameter_in_no_group_stays_as_it_is():
    engine = start(without="up.bias")
    assert torch.equal(train(engine)["up.bias"], OddModel().up.bias)


def test_another_class_of_adamw_gives_the_same_run():
    assert_same_bits(train(start(HostAdamW8bit, lr=0.01)), train(start(lr=0.01)))


def at_stage(stage, **extra):
    return {"train_micro_batch_size_per_gpu": 6, "zero_optimization": ZERO2 | {"stage": stage}} | extra


@pytest.mark.parametrize("stage", [1, 2])
def test_weights_that_the_script_has_rebound_go_on_training(stage):
    engine = start(config=at_stage(stage))
    for parameter in engine.module.parameters():
        parameter.data = parameter.data.clone()
    assert_same_bits(train(engine), train(start(config=at_stage(stage))))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_grad_drops_the_gradient_just_where_deepspeeds_does(stage):
    norms = []
    for start_with in (deepspeed.initialize, initialize):
        config = at_stage(stage, gradient_accumulation_steps=2)
        engine, *_ = start_with(model=OddModel(), optimizer=torch.optim.AdamW, config=config)
        engine.backward(100 * engine(batch(9)))
        engine.optimizer.zero_grad()
        train(engine)
        norms.append(float(engine.get_global_grad_norm()))
    assert norms[1] == pytest.approx(norms[0], rel=1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_second_engine_takes_the_model_over(stage):
    first = start(config=at_stage(stage))
    train(first, [0])
    second, *_ = initialize(model=first.module, optimizer=torch.optim.AdamW, config=at_stage(stage))
    train(second, [1])
    assert second.get_global_grad_norm() > 0.1
    with pytest.raises(UserError, match="a later one has taken its parameters"):
        first.step()
    with pytest.raises(UserError, match="Leave offload_states out"):
        second.offload_states()


def test_an_fp16_run_that_has_diverged_ends():
    engine = start(config=at_stage(2, fp16={"enabled": True, "initial_scale_power": 1, "hysteresis": 1}))
    with pytest.raises(Exception, match="loss scale already at minimum"):
        for step in range(4):
            engine.backward(engine(batch(step)) * torch.inf)
            engine.step()


def stepped_adamw(groups):
    optimizer = torch.optim.AdamW(groups)
    groups[0]["params"][0].grad = torch.ones_like(groups[0]["params"][0])
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": torch.optim.SGD}, "optimizer is torch.optim.sgd.SGD"),
        ({"kind": type("AdamW", (torch.optim.AdamW,), {})}, "test_initialize.AdamW"),
        ({"kind": torch.optim.Adam}, "Group 0 adds its weight decay to the gradient"),
        ({"kind": stepped_adamw}, "has state already"),
        ({"amsgrad": True}, "no amsgrad=True"),
        ({"config": {"train_batch_size": 6}}, "needs ZeRO"),
        ({"config": None}, "Give one DeepSpeed config"),
        ({"config": CONFIG | {"dstrainer": {"optimiser": "adamw"}}}, "for 32-bit state"),
        ({"config": CONFIG | {"torch_autocast": {"enabled": True}}}, "torch_autocast.enabled = True"),
        ({"config": CONFIG | {"zero_optimization": ZERO2 | {"offload_optimizer": {"device": "nvme"}}}}, 'to "cpu"'),
        ({"config": CONFIG | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}}, "grad_accum"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(options, message):
    with pytest.raises(UserError, match=message):
        start(**options)


def test_model_parallelism_and_other_optimizers_in_the_config_are_refused():
    with pytest.raises(UserError, match="data-parallel only"):
        initialize(model=OddModel(), optimizer=torch.optim.AdamW, config=CONFIG, mpu=object())
    with pytest.raises(UserError, match=r"optimizer.type is 'Lion'"):
        initialize(model=OddModel(), config=CONFIG | {"optimizer": {"type": "Lion"}})


@pytest.fixture
def saved(tmp_path):
    engine = start(lr=0.01)
    weights = train(engine)
    engine.save_checkpoint(tmp_path)
    return weights


@pytest.mark.parametrize("how", [{"load_optimizer_states": False}, {"load_module_only": True}])
def test_weights_can_be_loaded_without_state(saved, tmp_path, how):
    engine = start(lr=0.0)
    engine.optimizer.param_groups[1]["lr"] = 0.0
    engine.load_checkpoint(tmp_path, **how)
    assert_same_bits(train(engine, [2]), saved)


@pytest.mark.parametrize("stage", [2, 3])
def test_without_the_line_a_checkpoint_is_refused_and_not_resumed_from_zeros(tmp_path, stage):
    def one_group(groups):
        # In the model's order, so that the flat masters would fit.
        return torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])

    config = CONFIG | {"zero_optimization": ZERO2 | {"stage": stage}}
    engine, *_ = initialize(model=(model := OddModel()), optimizer=one_group, config=config)
    train(engine)
    engine.save_checkpoint(tmp_path)
    engine, *_ = deepspeed.initialize(model=(model := OddModel()), optimizer=one_group, config=config)
    with pytest.raises(ValueError, match="parameter group"):
        engine.load_checkpoint(tmp_path)


def test_a_cut_or_missing_file_is_named(saved, tmp_path):
    (file,) = tmp_path.glob("*/*_optim_states.pt")
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"{file.name} is cut short"):
        start().load_checkpoint(tmp_path)
    shutil.move(file, tmp_path)
    with pytest.raises(UserError, match=r"has no .*optim_states.pt"):
        start().load_checkpoint(tmp_path)


def test_a_trainer_without_deepspeed_is_refused(tmp_path, no_accelerate_state):
    with pytest.raises(UserError, match="needs DeepSpeed"):
        use_lean_offload(transformers.Trainer(tiny_llama(), transformers.TrainingArguments(tmp_path)))
    with pytest.raises(UserError, match="not a SimpleNamespace"):
        use_lean_offload(SimpleNamespace())


def test_an_optimizer_that_trainer_would_discard_is_refused_and_so_is_a_late_call(tmp_path, no_accelerate_state):
    model = tiny_llama()
    arguments = transformers.TrainingArguments(tmp_path, deepspeed=CONFIG | {"train_batch_size": "auto"})
    trainer = transformers.Trainer(model, arguments, optimizers=(HostAdamW8bit(model.parameters()), None))
    with pytest.raises(UserError, match="discards the optimizer"):
        use_lean_offload(trainer)
    trainer.optimizer = None
    trainer.accelerator.deepspeed_engine_wrapped = object()
    with pytest.raises(UserError, match="started already"):
        use_lean_offload(trainer)
