"""QLoRA, judged by transformers, peft and bitsandbytes in a plain loop."""

import json
import shutil
import weakref

import bitsandbytes
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from architectures import ARCHITECTURES
from cases import RunLog, assert_same_bits, train_all, train_here
from dstrainer import UserError
from dstrainer.checkpoint.formats.native.reader import Checkpoint
from dstrainer.export.options import ExportOptions
from dstrainer.export.to_safetensors import export_safetensors
from dstrainer.models.causal_lm import PretrainedLM
from dstrainer.models.sharded_loading import plain_context
from dstrainer.utils.seeding import seed_host
from planning import plan_of, plan_text
from reference import mean_token_loss, plain_loop
from tiny_models import tiny_llama, token_rows

KINDS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "int8": {"load_in_8bit": True},
}
STEPS = 3


def load_plainly(folder, kind, **settings):
    config = BitsAndBytesConfig(**KINDS[kind] | settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, dtype=torch.float32)


def load(folder, quantize=None, *, has_lora=True):
    return PretrainedLM(str(folder), None, False, quantize=quantize, has_lora=has_lora).load_model(plain_context())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    tiny_llama(hidden_size=64, intermediate_size=128, attention_bias=True).save_pretrained(folder / "model")
    load_plainly(folder / "model", "int8").save_pretrained(folder / "stored-int8")
    # As for FSDP: the packed bytes pass for floats.
    stored = load_plainly(folder / "model", "nf4", bnb_4bit_quant_storage=torch.float32)
    stored.save_pretrained(folder / "stored-nf4")
    return folder


@pytest.fixture(scope="module")
def job(language_job, folder):
    options = language_job | {
        "task.model": folder / "model",
        "task.val_data": None,
        "task.lora.rank": 4,
        "max_steps": STEPS,
    }
    options |= {"global_batch_size": 20, "micro_batch_size": 10, "precision": "fp32", "deepspeed": "zero2"}
    options |= {"optimizer.name": "adamw", "optimizer.lr": 0.003, "optimizer.weight_decay": 0.0}
    return options | {"schedule.name": "constant", "schedule.warmup_steps": 0, "checkpoint.every": 2}


@pytest.fixture(scope="module")
def runs(language_job, job, folder):
    cases = []
    for kind in KINDS:
        quantized = job | {"task.quantize": kind}
        in_bf16 = {"precision": "bf16", "deepspeed": "zero2_offload", "max_steps": 2}
        cases += [
            quantized
            | {"output_dir": folder / kind, "task.val_data": language_job["task.val_data"], "validation.every": 2},
            quantized | {"output_dir": folder / f"{kind}-resumed", "stop_at_step": 2},
            quantized | {"output_dir": folder / f"{kind}-resumed"},
            job | {"task.model": folder / f"stored-{kind}", "output_dir": folder / f"{kind}-stored"},
            job | in_bf16 | {"task.model": folder / f"stored-{kind}", "output_dir": folder / f"{kind}-bf16"},
        ]
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_the_losses_and_the_adapter_are_those_of_a_plain_loop(runs, kind):
    base = load_plainly(runs / "model", kind)
    seed_host(0, "lora")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.003, weight_decay=0)
    expected = plain_loop(model, optimizer, lambda _: mean_token_loss(model, token_rows(20)), STEPS, 20)
    run = RunLog(runs / kind)
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-5)
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-4)
    exported = peft.PeftModel.from_pretrained(load_plainly(runs / "model", kind), run.folder / "final")
    adapters = [peft.get_peft_model_state_dict(each) for each in (exported, model)]
    torch.testing.assert_close(*adapters, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("other", ["resumed", "stored"])
def test_a_resumed_run_and_one_from_stored_quantized_weights_have_the_same_bits(runs, kind, other):
    run = RunLog(runs / f"{kind}-{other}")
    assert_same_bits(run.weights(), RunLog(runs / kind).weights())
    assert "no place for" not in run.text


@pytest.mark.parametrize("kind", KINDS)
def test_the_cast_to_bf16_spares_the_quantized_weights(runs, kind):
    in_fp32 = RunLog(runs / kind).column("grad_norm")[:2]
    assert RunLog(runs / f"{kind}-bf16").column("grad_norm") == pytest.approx(in_fp32, rel=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_on_another_layout(runs, job, kind, tmp_path):
    whole = RunLog(runs / kind)
    train_here(
        job | {"task.quantize": kind, "resume": whole.checkpoint(2), "deepspeed": "zero0", "output_dir": tmp_path}
    )
    assert RunLog(tmp_path).steps_with("loss") == [3]
    torch.testing.assert_close(RunLog(tmp_path).weights(), whole.weights(), atol=2e-5, rtol=0)


def test_a_checkpoint_has_no_quantized_weights_and_merges_into_the_plain_base(runs, tmp_path):
    checkpoint = Checkpoint.open(RunLog(runs / "nf4").checkpoint(STEPS))
    assert not [key for key in checkpoint.tensors if key.endswith("base_layer.weight")]
    with pytest.raises(UserError, match="--base_model"):
        export_safetensors(checkpoint, tmp_path, ExportOptions(lora="merged"))
    export_safetensors(checkpoint, tmp_path, ExportOptions(lora="merged", base_model=runs / "model"))
    base = AutoModelForCausalLM.from_pretrained(runs / "model")
    expected = peft.PeftModel.from_pretrained(base, runs / "nf4" / "final").merge_and_unload()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), expected.state_dict())


@pytest.mark.parametrize("now", [None, "int8"])
def test_a_change_of_the_type_is_refused_on_resume(runs, job, now, tmp_path):
    options = job | {"task.quantize": now, "resume": RunLog(runs / "nf4").checkpoint(2), "output_dir": tmp_path}
    with pytest.raises(UserError, match=f"model.quantize was 'nf4', and is now {now!r}"):
        train_here(options)


def test_the_simulated_device_gives_the_cpus_losses(runs, job, tmp_path):
    cases = [job | {"task.quantize": kind, "max_steps": 2, "output_dir": tmp_path / kind} for kind in KINDS]
    # bitsandbytes would spend minutes on compiling its kernels for an unknown device.
    train_all(1, cases, tmp_path, device="sim", TORCHDYNAMO_DISABLE="1")
    for kind, tolerance in {"nf4": 1e-4, "int8": 2e-3}.items():
        # Off the CPU, the 8-bit layers quantize their inputs too.
        expected = RunLog(runs / kind).column("loss")[:2]
        assert RunLog(tmp_path / kind).column("loss") == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deepspeed": "zero3"}, "ZeRO-3 cannot .* --deepspeed zero2"),
        ({"task.lora.rank": 0}, "--task.quantize nf4 .* Add --task.lora.rank"),
        ({"task.lora.modules_to_save": ["mlp"]}, "layers.0.mlp is quantized"),
        ({"task.model": "stored-int8"}, "already quantized, as int8"),
        ({"task.model": "stored-nf4", "task.quantize": None, "task.lora.rank": 0}, "Add --task.lora.rank"),
    ],
)
def test_train_and_plan_refuse_alike(job, folder, tmp_path, options, message):
    options = job | {"task.quantize": "nf4", "output_dir": tmp_path} | options
    options["task.model"] = folder / options["task.model"]
    for command in (train_here, plan_of):
        with pytest.raises(UserError, match=message):
            command(options)


def with_stored_settings(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def test_a_format_that_cannot_be_trained_is_refused(folder, tmp_path):
    source = shutil.copytree(folder / "model", tmp_path / "model")
    with_stored_settings(source, {"quant_method": "gptq", "bits": 4})
    with pytest.raises(UserError, match=r"quantized as gptq.*--task.quantize nf4"):
        load(source)


def test_fp8_weights_are_trained_as_plain_ones(folder, language_job, job, tmp_path):
    source = shutil.copytree(folder / "model", tmp_path / "model")
    weights = load_file(source / "model.safetensors")
    plain = AutoModelForCausalLM.from_pretrained(source)
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (64 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([side // 32 for side in weights[name].shape], 1 / 64)
        plain.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, source / "model.safetensors")
    with_stored_settings(source, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    options = job | {"task.model": source, "task.lora.rank": 0, "max_steps": 1, "output_dir": tmp_path / "run"}
    train_here(options | {"task.val_data": language_job["task.val_data"]})
    run = RunLog(tmp_path / "run")
    assert run.column("loss") == pytest.approx([mean_token_loss(plain, token_rows(20)).item()], abs=1e-5)
    assert "no place for" not in run.text
    final = AutoModelForCausalLM.from_pretrained(run.folder / "final")
    assert run.column("val_loss") == pytest.approx([mean_token_loss(final, token_rows(7, seed=1)).item()], abs=1e-5)


def test_mxfp4_experts_are_loaded_as_plain_ones(tmp_path, caplog):
    ARCHITECTURES["gpt_oss"](intermediate_size=32).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    experts = [name for name in weights if name.endswith("_proj")]
    for name in experts:
        count, _, outputs = weights.pop(name).shape
        # By the OCP's specification, the code 3 is 1.5 and the scale 125 is a quarter.
        weights[f"{name}_blocks"] = torch.full((count, outputs, 1, 16), 0x33, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((count, outputs, 1), 125, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    with_stored_settings(tmp_path, {"quant_method": "mxfp4"})
    model = load(tmp_path, has_lora=False)
    assert [model.get_parameter(name).unique().tolist() for name in experts] == [[0.375]] * 4
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert "no place for" not in caplog.text


def test_the_fused_experts_are_named_as_not_quantized(tmp_path, caplog):
    ARCHITECTURES["mixtral"]().save_pretrained(tmp_path)
    load(tmp_path, "nf4")
    assert f"with {2 * 4 * 3 * 32 * 40:,} parameters, stay in the training precision" in caplog.text


def test_an_8_bit_layer_does_not_hold_its_input(folder):
    layer = load(folder / "model", "int8").train().model.layers[0].mlp.up_proj
    hidden = 2 * torch.ones(3, 64, requires_grad=True)
    held = weakref.ref(hidden)
    output = layer(hidden)
    del hidden
    assert output.requires_grad
    assert held() is None


def test_validation_does_not_repack_the_weights_on_a_cpu_with_bf16(folder, monkeypatch):
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    layer = load(folder / "model", "nf4").model.layers[0].mlp.up_proj
    packed = layer.weight.data.clone()
    layer.eval()(torch.ones(3, 64))
    assert torch.equal(layer.weight.data, packed)


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_counts_the_bytes_that_bitsandbytes_holds(job, folder, kind):
    options = job | {"accelerator": "cuda", "device_memory": 1}
    plain = plan_of(options)
    plan = plan_of(options | {"task.quantize": kind})
    stored = load_file(folder / f"stored-{kind}" / "model.safetensors")
    # Without the tables of codes, which are 1 KiB a layer.
    parts = ("proj.weight", "absmax", "SCB")
    held = sum(tensor.nbytes for name, tensor in stored.items() if name.endswith(parts))
    quantized = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128)
    assert plan["networks"]["model"] == plain["networks"]["model"] | {"quantized": quantized}
    assert plan["parts"]["device"]["weights"] == plain["parts"]["device"]["weights"] - 4 * quantized + held
    assert plan["activations_counted"]
    assert list(plan["presets"]) == ["zero2", "zero2_offload"]
    assert f"{quantized:,} of them quantized" in plan_text(options | {"task.model": folder / f"stored-{kind}"})
