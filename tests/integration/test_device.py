"""Training with the weights on a device: the simulated one, and CUDA where there is a GPU.

Choose one with `-k simulated` or `-k cuda`. All runs on a number of ranks share one launch, and on the simulated device
that launch fails on any hazard, so each test here also asserts that there was none.
"""

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from cases import RunLog, assert_same_bits, train_all
from dstrainer.cli import main
from layouts import PRESETS
from reference import language_trajectory, mean_token_loss
from tiny_models import tiny_llama, token_rows, write_rows

OFFLOADED = [name for name in PRESETS if "offload" in name]
FP16_PRESETS = ["zero2", "zero2_offload", "zero3_offload"]
LORA_PRESETS = ["zero2_offload", "zero3_offload_all"]
EMA_LAYOUTS = [
    ("zero2", "sharded"),
    ("zero3", "rank0"),
    ("zero2_offload", "rank0"),
    ("zero3_offload", "sharded"),
]
STEPS = 4
RUN = {"max_steps": STEPS, "global_batch_size": 6, "micro_batch_size": 2, "optimizer.lr": 0.003}
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}

# A run of these kinds is left out, and its tests skip, where a package is missing.
PACKAGES = {"exact": [], "lora": ["bitsandbytes", "peft"], "video": ["bitsandbytes", "av", "diffusers", "ftfy"]}
# These kinds also run on the CPU, to be compared with.
COMPARED_WITH_CPU = {"bf16", "fp16", "ema", "lora", "packed", "video"}
# A GPU's kernels round otherwise than the CPU's, which shows in 16 bits.
GPU_LOSS_TOLERANCE = 0.02


def kind_of(name):
    return name.split("-")[0]


def missing_packages(name):
    needed = PACKAGES.get(kind_of(name), ["bitsandbytes"])
    return [package for package in needed if not importlib.util.find_spec(package)]


def language_cases(models):
    """Names and options. A name that comes twice is a run that stops and resumes."""
    # First, since the peak is that of the process.
    wide = {"task.model": models / "wide", "task.data": models / "short.jsonl", "task.val_data": None}
    batches = {"max_steps": 2, "global_batch_size": 2, "micro_batch_size": 1}
    yield "wide", wide | batches | {"precision": "fp16", "checkpoint.enabled": False}
    for preset in PRESETS:
        exact = {"deepspeed": preset, "precision": "fp32", "optimizer.name": "adamw", "offload_activations": True}
        yield f"exact-{preset}", exact
        bf16 = {"deepspeed": preset, "precision": "bf16", "ema.decay": 0.9}
        yield f"bf16-{preset}", bf16
        yield f"resumed-{preset}", bf16 | {"stop_at_step": 2}
        yield f"resumed-{preset}", bf16
    for preset in OFFLOADED:
        yield f"stock-{preset}", {"deepspeed": preset, "precision": "bf16", "lean_offload": False}
    for preset in FP16_PRESETS:
        yield f"fp16-{preset}", {"deepspeed": preset, "precision": "fp16"}
    for preset, placement in EMA_LAYOUTS:
        ema = {"ema.decay": 0.9, "ema.placement": placement, "validation.every": 2, "validation.weights": "both"}
        yield f"ema-{preset}-{placement}", {"deepspeed": preset, "precision": "bf16"} | ema
    for preset in LORA_PRESETS:
        yield f"lora-{preset}", {"deepspeed": preset, "precision": "bf16", "task.lora.rank": 2, "optimizer.lr": 0.02}
    yield "packed", {"task.pack": True, "task.seq_len": 32, "precision": "bf16", "global_batch_size": 4}
    dropout = {"task.model": models / "dropout", "precision": "bf16"}
    yield "dropout-kept", dropout | {"gradient_checkpointing": False}
    yield "dropout-offloaded", dropout | {"gradient_checkpointing": True, "offload_activations": True}


def video_case(demo):
    from videos import as_run, wan_options

    task = wan_options(demo, text_length=8, conditioning="first_frame", samples={"count": 1, "steps": 2})
    return as_run("VideoFlow", task, max_steps=2, precision="bf16", deepspeed="zero3_offload")


@pytest.fixture(scope="module")
def cases(language_job, tmp_path_factory, request):
    models = tmp_path_factory.mktemp("device-models")
    tiny_llama(**WIDE).save_pretrained(models / "wide")
    # A CPU multiplies fp16 matrices slowly.
    write_rows(models / "short.jsonl", [[1, 2], [3, 4]])
    tiny_llama(attention_dropout=0.3).save_pretrained(models / "dropout")
    listed = [(name, language_job | RUN | options) for name, options in language_cases(models)]
    if not missing_packages("video"):
        listed.append(("video", video_case(request.getfixturevalue("demo"))))
    return listed


@dataclass
class Runs:
    device: str
    ranks: int
    folder: Path

    def reason_to_skip(self, name):
        if missing := missing_packages(name):
            return f"needs {', '.join(missing)}"
        if (name, self.device, self.ranks) == ("wide", "sim", 2):
            return "too slow to simulate on two ranks as well as on one"
        return None

    def train(self, cases, **env):
        placed = []
        for name, options in cases:
            if not self.reason_to_skip(name):
                placed.append(options | {"output_dir": self.folder / name})
        train_all(self.ranks, placed, self.folder, device=self.device, **env)

    def __getitem__(self, name):
        if reason := self.reason_to_skip(name):
            pytest.skip(reason)
        return RunLog(self.folder / name)


@pytest.fixture(
    scope="module",
    params=[("sim", 1), ("sim", 2), ("cuda", 1), ("cuda", 2)],
    ids=["simulated-1", "simulated-2", "cuda-1", "cuda-2"],
)
def runs(request, tmp_path_factory):
    device, ranks = request.param
    if device == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} CUDA device(s)")
    made = Runs(device, ranks, tmp_path_factory.mktemp(f"{device}-{ranks}"))
    made.train(request.getfixturevalue("cases"))
    return made


@pytest.fixture(scope="module")
def cpu_runs(runs, cases, tmp_path_factory):
    made = Runs("cpu", runs.ranks, tmp_path_factory.mktemp(f"cpu-{runs.ranks}"))
    # Otherwise torch would take the GPU for its accelerator, whatever DeepSpeed is told.
    env = {"CUDA_VISIBLE_DEVICES": ""} if torch.cuda.is_available() else {}
    made.train([(name, options) for name, options in cases if kind_of(name) in COMPARED_WITH_CPU], **env)
    return made


@functools.cache
def plain_trajectory(model_folder):
    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0)

    return language_trajectory(model_folder, token_rows(20), token_rows(7, 1), adamw, STEPS, 6)


def assert_as_on_the_cpu(runs, cpu_runs, name, columns=("loss", "val_loss"), weights=("final",), tolerance=0):
    actual = runs[name]
    expected = cpu_runs[name]
    if runs.device == "cuda":
        tolerance = GPU_LOSS_TOLERANCE
    for column in columns:
        assert expected.column(column)
        assert actual.column(column) == pytest.approx(expected.column(column), rel=tolerance, abs=0), column
    if tolerance == 0:
        for folder in weights:
            assert_same_bits(actual.weights(folder), expected.weights(folder))


@pytest.mark.parametrize("preset", PRESETS)
def test_fp32_with_offloaded_activations_equals_plain_pytorch(language_job, runs, preset):
    expected = plain_trajectory(language_job["task.model"])
    run = runs[f"exact-{preset}"]
    assert run.column("loss") == pytest.approx(expected.losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(expected.norms, rel=1e-3)
    assert run.column("val_loss") == pytest.approx([expected.val_loss], abs=1e-4)
    assert min(run.column("peak_device_bytes")) > 0


@pytest.mark.parametrize("preset", PRESETS)
def test_bf16_equals_the_cpu(runs, cpu_runs, preset):
    assert_as_on_the_cpu(runs, cpu_runs, f"bf16-{preset}", weights=("final", "final-ema"))


@pytest.mark.parametrize("preset", FP16_PRESETS)
def test_fp16_equals_the_cpu(runs, cpu_runs, preset):
    assert_as_on_the_cpu(runs, cpu_runs, f"fp16-{preset}")


@pytest.mark.parametrize("preset", OFFLOADED)
def test_lean_offload_on_and_off_give_the_same_bits(runs, preset):
    lean = runs[f"bf16-{preset}"]
    assert "lean offload            on" in lean.text
    assert_same_bits(lean.weights(), runs[f"stock-{preset}"].weights())


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("weights", ["final", "final-ema"])
def test_a_resumed_run_ends_on_the_same_bits(runs, preset, weights):
    assert_same_bits(runs[f"resumed-{preset}"].weights(weights), runs[f"bf16-{preset}"].weights(weights))


@pytest.mark.parametrize(("preset", "placement"), EMA_LAYOUTS)
def test_validation_on_ema_weights_equals_the_cpu_and_leaves_training_as_it_was(runs, cpu_runs, preset, placement):
    name = f"ema-{preset}-{placement}"
    assert_as_on_the_cpu(runs, cpu_runs, name, columns=("loss", "val_loss", "ema_val_loss"))
    validated = runs[name]
    undisturbed = runs[f"bf16-{preset}"]
    assert validated.column("ema_val_loss")[-1] > validated.column("val_loss")[-1]
    assert_same_bits(validated.weights(), undisturbed.weights())
    assert_same_bits(validated.weights("final-ema"), undisturbed.weights("final-ema"))


def test_packed_rows_equal_the_cpu(runs, cpu_runs):
    assert_as_on_the_cpu(runs, cpu_runs, "packed", columns=("loss", "val_loss", "token_accuracy"))


@pytest.mark.parametrize("preset", LORA_PRESETS)
def test_lora_equals_the_cpu(runs, cpu_runs, preset):
    assert_as_on_the_cpu(runs, cpu_runs, f"lora-{preset}")
    # These start at zero.
    trained = [weight for name, weight in runs[f"lora-{preset}"].weights().items() if "lora_B" in name]
    assert trained
    assert all(weight.any() for weight in trained)


@pytest.mark.parametrize("preset", ["zero2", "zero3_offload_all"])
def test_an_export_loads_in_transformers(language_job, runs, preset, tmp_path):
    run = runs[f"exact-{preset}"]
    assert main(["export", str(run.checkpoint(STEPS)), str(tmp_path / "exported")]) == 0
    expected = plain_trajectory(language_job["task.model"]).val_loss
    for folder in (tmp_path / "exported", run.folder / "final"):
        model = AutoModelForCausalLM.from_pretrained(folder)
        assert mean_token_loss(model, token_rows(7, 1)).item() == pytest.approx(expected, abs=1e-4)


def test_recomputing_from_offloaded_activations_repeats_the_dropout(runs):
    kept = runs["dropout-kept"]
    assert kept.column("loss")[0] != runs["bf16-zero2_offload"].column("loss")[0]
    assert_same_bits(runs["dropout-offloaded"].weights(), kept.weights())


def test_a_video_task_equals_the_cpu_and_writes_samples(runs, cpu_runs):
    # The text encoder runs in bf16 on a device, and in fp32 on the CPU.
    assert_as_on_the_cpu(runs, cpu_runs, "video", tolerance=1e-3)
    assert list(runs["video"].folder.glob("samples/*/*.mp4"))


def test_with_offload_the_device_holds_no_masters(runs):
    parameters = 4 * 3 * 1024 * (1024 + 4096)
    assert 2 * parameters < runs["wide"].column("peak_device_bytes")[-1] < 6 * parameters
