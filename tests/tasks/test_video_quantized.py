"""--task.quantize in the video tasks, against plain runs on a model whose weights were rounded beforehand."""

import re
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Params4bit
from safetensors.torch import load_file, save_file

from cases import RunLog, train_all, train_here
from dstrainer import UserError
from dstrainer.cli import main
from dstrainer.models.sharded_loading import plain_context
from dstrainer.tasks import VideoFlow
from dstrainer.tensors.quantized import quantized_weights
from videos import as_run, wan_options

ROUNDED = re.compile(r"blocks\.\d\.(attn\d\.to_|ffn\.).*weight|.*(SelfAttention\.[qkvo]|DenseReluDense\.\w+)\.weight")
PRESET_OF = {"fp8": "zero3", "nf4": "zero3_offload_all"}


def rounded(weight, kind):
    if kind == "nf4":
        packed = Params4bit(weight, quant_type="nf4", blocksize=64, compress_statistics=False).to("cpu")
        return dequantize_4bit(packed.data, packed.quant_state)
    scales = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.fixture(scope="module")
def rounded_models(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounded")
    for kind in PRESET_OF:
        shutil.copytree(demo / "wan", folder / kind)
        for file in (folder / kind).glob("t*/*.safetensors"):
            tensors = load_file(file)
            tensors |= {name: rounded(each, kind) for name, each in tensors.items() if ROUNDED.fullmatch(name)}
            save_file(tensors, file, {"format": "pt"})
    return folder


def options(demo, **changes):
    return wan_options(demo, text_length=8, num_frames=5, val_data=None) | changes


def job(demo, task="VideoFlow", **changes):
    run = {"max_steps": 3, "global_batch_size": 2, "optimizer.name": "adamw", "optimizer.lr": 0.02}
    return as_run(task, options(demo, **changes), **run) | {"micro_batch_size": 1}


def lora(demo, **changes):
    return job(demo, lora={"rank": 2}, **changes)


def distill(demo, **changes):
    return job(demo, "Distill", **changes) | {"max_steps": 1}


@pytest.fixture(scope="module")
def runs(demo, tmp_path_factory):
    """On two ranks. The LoRA runs stop a step before their end."""
    folder = tmp_path_factory.mktemp("quantized-runs")
    cases = []
    for kind, preset in PRESET_OF.items():
        cases.append(lora(demo, quantize=kind) | {"deepspeed": preset, "stop_at_step": 2, "output_dir": folder / kind})
    teacher = distill(demo, quantize="fp8", quantize_text_encoder=False)
    train_all(2, [*cases, teacher | {"deepspeed": "zero3_offload", "output_dir": folder / "teacher"}], folder)
    return folder


@pytest.mark.parametrize("kind", PRESET_OF)
def test_a_lora_begun_under_zero3_and_resumed_under_zero2_equals_one_on_rounded_weights(
    demo, rounded_models, runs, kind, tmp_path
):
    assert train_here(lora(demo, quantize=kind) | {"output_dir": runs / kind}) == "finished"
    train_here(lora(demo, model=str(rounded_models / kind)) | {"output_dir": tmp_path / "plain"})
    quantized = RunLog(runs / kind)
    plain = RunLog(tmp_path / "plain")
    for column in ("loss", "grad_norm"):
        assert quantized.column(column) == pytest.approx(plain.column(column), rel=1e-5)
    torch.testing.assert_close(quantized.weights(), plain.weights(), atol=1e-4, rtol=0)

    base = f"--base_model={demo / 'wan' / 'transformer'}"
    assert main(["export", str(quantized.folder), str(tmp_path / "merged"), "--lora=merged", base]) == 0
    name = "blocks.1.ffn.net.2"
    factors = {key.split(".lora_")[1][0]: each for key, each in quantized.weights().items() if name in key}
    merged = RunLog(tmp_path).weights("merged")[f"{name}.weight"]
    original = RunLog(demo / "wan").weights("transformer")[f"{name}.weight"]
    assert factors["B"].any()
    torch.testing.assert_close(merged, original + 2 * factors["B"] @ factors["A"])


def test_a_teacher_is_quantized_beside_networks_that_are_trained_in_full(demo, rounded_models, runs, tmp_path):
    plain = {"student": str(demo / "wan"), "critic": str(demo / "wan"), "teacher": str(rounded_models / "fp8")}
    train_here(distill(demo, **plain) | {"output_dir": tmp_path})
    (actual,) = RunLog(runs / "teacher").records
    (expected,) = RunLog(tmp_path).records
    losses = [name for name in expected if "loss" in name or "grad_norm" in name]
    assert len(losses) > 1
    assert [actual[name] for name in losses] == pytest.approx([expected[name] for name in losses], rel=1e-4)


def test_a_resume_refuses_another_type(demo, runs):
    with pytest.raises(UserError, match=r"quantize\.type was 'fp8', and is now 'nf4'"):
        train_here(lora(demo, quantize="nf4") | {"max_steps": 4, "output_dir": runs / "fp8"})


@pytest.mark.parametrize(("kind", "bytes_per_element"), [("fp8", 1 + 4 / 64), ("nf4", 0.5 + 4 / 64)])
def test_the_layers_are_small_and_keep_no_plain_weight_for_the_backward_pass(demo, kind, bytes_per_element):
    task = VideoFlow(**options(demo, quantize=kind))
    model, _ = task.denoiser.load(plain_context(), kind)
    layer = model.blocks[0].attn1.to_q
    assert layer.weight.nbytes == quantized_weights(model)[layer.weight].nbytes == 64 * 64 * bytes_per_element
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(torch.ones(1, 64, requires_grad=True))
    assert not saved


def test_prompts_of_another_type_are_other_entries_of_the_cache(demo):
    def digest(**changes):
        return VideoFlow(**options(demo, **changes)).family.text_encoder().digest

    assert len({digest(), digest(quantize="fp8"), digest(quantize="nf4")}) == 3
    assert digest(quantize="fp8", quantize_text_encoder=False) == digest()


def test_quantizing_nothing_is_refused(demo):
    task = VideoFlow(**options(demo, quantize="fp8", quantize_text_encoder=False))
    with pytest.raises(UserError, match=r"applies to nothing.*--task\.lora\.rank"):
        task.build_networks(plain_context())
