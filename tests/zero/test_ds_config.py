"""DeepSpeed JSON as people have it."""

import json
import math
import re
import time
from pathlib import Path

import pytest
import torch
from deepspeed.runtime import lr_schedules
from hypothesis import given, settings
from hypothesis import strategies as st

from cases import RunLog, train_all, train_here
from dstrainer import TrainConfig, UserError
from dstrainer.config import OptimizerConfig, ScheduleConfig
from dstrainer.config.resolved import ResolvedOptimizerConfig
from dstrainer.zero.config.resolve import ResumedSettings, resolve_settings
from dstrainer.zero.config.run_schedule import make_schedule
from dstrainer.zero.config.validate import KNOWN_KEYS

PUBLIC = Path(__file__).parents[3] / "shared" / "public-ds-configs"

EVERYTHING_AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": "auto",
    "communication_data_type": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "offload_optimizer": {"device": "auto", "nvme_path": "auto", "pin_memory": "auto"},
        "offload_param": {"device": "auto"},
        "stage": 3,
        **dict.fromkeys(["reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size"], "auto"),
        **dict.fromkeys(["stage3_param_persistence_threshold", "stage3_max_live_parameters"], "auto"),
    },
}


@pytest.fixture
def resolve(tmp_path):
    def resolve(content, world_size=2, hardware=(), **options):
        path = tmp_path / "ds.json"
        text = json.dumps(content) if isinstance(content, dict) else content
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return resolve_settings(TrainConfig(deepspeed=str(path), **options), world_size, hardware)

    return resolve


@pytest.mark.parametrize("warmup", [None, 2])
def test_auto_everywhere_trains_and_is_recorded_resolved(language_job, tmp_path, warmup):
    (tmp_path / "auto.json").write_text(json.dumps(EVERYTHING_AUTO))
    options = {
        "deepspeed": tmp_path / "auto.json",
        "max_steps": 4,
        "optimizer.lr": 0.01,
        "schedule.warmup_steps": warmup,
    }
    train_here(language_job | options | {"output_dir": tmp_path / "run", "precision": "fp32"})
    text = (tmp_path / "run" / "ds_config.json").read_text()
    zero = json.loads(text)["zero_optimization"]
    assert "auto" not in text
    sizes = [
        zero[key] for key in ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    ]
    assert sizes == [48 * 48, int(0.9 * 48 * 48), 480]
    assert RunLog(tmp_path / "run").column("lr") == pytest.approx(
        [0, 0, 0.01, 0.01] if warmup else [0.01, 0.0075, 0.005, 0.0025]
    )
    # The two records of a run describe it again, without a conflict.
    again = {"config": tmp_path / "run" / "config.yaml", "deepspeed": tmp_path / "run" / "ds_config.json"}
    train_here(again | {"output_dir": tmp_path / "again"})
    assert RunLog(tmp_path / "again").column("loss") == RunLog(tmp_path / "run").column("loss")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_comments_and_encodings(resolve, encoding):
    text = '// mine\r\n{\r\n "_comment": "é",\r\n "zero_optimization": {"stage": 3,},'
    text += " /* x */\r\n # y\r\n gradient_clipping: 5e-1\r\n}"
    resolved = resolve(text.encode(encoding))
    assert (resolved.stage, resolved.config.max_grad_norm) == (3, 0.5)


def test_the_files_values_stand_and_the_block_does_not_choose_the_optimizer(resolve):
    params = {"lr": 3e-4, "betas": [0.8, 0.9], "eps": "1e-6", "weight_decay": 0.1}
    file = {"optimizer": {"type": "AdamW", "params": params}, "gradient_clipping": 0, "train_batch_size": 12}
    resolved = resolve(file | {"gradient_accumulation_steps": 2}, optimizer=OptimizerConfig(lr=3e-4))
    assert resolved.config.optimizer == ResolvedOptimizerConfig(lr=3e-4, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1)
    assert (resolved.config.max_grad_norm, resolved.global_batch_size, resolved.micro_batch_size) == (0, 12, 3)


def test_one_message_lists_every_conflict(resolve):
    file = {
        "train_batch_size": 8,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
    }
    schedule = ScheduleConfig(name="cosine", warmup_steps=6)
    with pytest.raises(UserError) as refusal:
        resolve(
            file,
            global_batch_size=4,
            max_grad_norm=2,
            precision="fp32",
            optimizer=OptimizerConfig(lr=1),
            schedule=schedule,
        )
    for option in (
        "global_batch_size",
        "max_grad_norm",
        "precision",
        "optimizer.lr",
        "schedule.name",
        "schedule.warmup_steps",
    ):
        assert f"--{option} is" in str(refusal.value)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (
            {"zero_optimisation": {"stage": 2}},
            "unknown key zero_optimisation. The nearest valid one is zero_optimization",
        ),
        ({"zero_optimization": {"stage": 2, "ofload_optimizer": {}}}, "nearest valid one is offload_optimizer"),
        ({"zero_optimization": {"offload_param": {"devise": "cpu"}}}, "offload_param.devise.* is device"),
        ({"stage": 2}, "unknown key stage. It belongs in zero_optimization"),
        ({"optimizer": {"type": "AdamW", "params": {"weightdecay": 1}}}, "is weight_decay"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 1}}}, "is warmup_num_steps"),
        ({"scheduler": {"type": "Cosine"}}, "is not one of"),
        ({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}}, "optimizer.type cannot be 'Lamb'"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "coupled"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, '"nvme" in offload_optimizer'),
        ({"zero_optimization": {"stage": 4}}, "stage"),
        ({"zero_optimization": {"stage": 2, "overlap_comm": "often"}}, "overlap_comm is 'often'"),
        ({"zero_optimization": {"stage": None}}, "stage is null"),
        ({"bf16": True}, "bf16 is True; it must be a block"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"train_batch_size": 0}, "train_batch_size is 0"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1}, "takes 4"),
        ('{"bf16": {}, "bf16": {}}', "'bf16' stands twice"),
        ('{\n"bf16": {\n"enabled" true}}', "line 3"),
        ("[1]", "must hold a JSON object"),
        ("", "must hold a JSON object"),
        (b"{\xff\xfe\xfa}", "not Unicode"),
    ],
)
def test_refusals(resolve, file, message):
    with pytest.raises(UserError, match=message):
        resolve(file)


@pytest.mark.parametrize(("text", "message"), [("[" * 100_000, "nested more than"), (" " * 10_000_000, "too many")])
def test_limits(resolve, text, message):
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        resolve(text)
    assert time.process_time() - started < 10


def test_keywords_and_numbers_written_as_text(resolve):
    resolved = resolve(
        {"train_batch_size": " Auto", "prescale_gradients": "false", "zero_optimization": {"stage": "3"}}
    )
    assert (resolved.global_batch_size, resolved.deepspeed["prescale_gradients"], resolved.stage) == (8, False, 3)


def test_fewer_ranks_raise_the_accumulation_and_not_the_micro_batch(tmp_path):
    (tmp_path / "ds.json").write_text('{"gradient_accumulation_steps": 4, "train_micro_batch_size_per_gpu": "auto"}')
    saved = ResumedSettings(global_batch_size=32, micro_batch_size=1, records_accumulation=True, stated_accumulation=4)
    resolved = resolve_settings(TrainConfig(deepspeed=str(tmp_path / "ds.json")), 1, [], saved)
    assert (resolved.global_batch_size, resolved.micro_batch_size, resolved.accumulation) == (32, 1, 32)


def test_legacy_keys(resolve, caplog):
    zero = {"stage": 3, "cpu_offload": True, "cpu_offload_params": True, "cpu_offload_use_pin_memory": True}
    resolved = resolve({"zero_optimization": zero, "bfloat16": {"enabled": True}, "amp": {"enabled": False}})
    assert resolved.offloads("optimizer") and resolved.offloads("param") and resolved.dtype == torch.bfloat16
    assert "amp has no effect" in caplog.text
    assert resolve({"zero_optimization": True}).stage == 1


@pytest.mark.parametrize(
    ("file", "hardware", "expected"),
    [
        ({"bf16": {"enabled": "auto"}}, [], "fp32"),
        ({"bf16": {"enabled": "auto"}}, ["bf16"], "bf16"),
        ({"bf16": {"enabled": "auto"}}, ["fp16"], "fp16"),
        ({"bf16": {"enabled": True}}, [], "bf16"),
        ({"bf16": {"enabled": False}}, ["bf16", "fp16"], "fp32"),
        ({"bf16": {"enabled": False}, "fp16": {"enabled": "auto"}}, ["bf16", "fp16"], "fp16"),
    ],
)
def test_automatic_precision(resolve, file, hardware, expected):
    assert resolve(file, hardware=hardware).config.precision == expected


def test_came_is_refused_where_weights_are_flattened(resolve):
    with pytest.raises(UserError, match="matrix shape"):
        resolve({"zero_optimization": {"stage": 1}}, optimizer=OptimizerConfig(name="came"))


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {"warmup_max_lr": 0.01, "warmup_num_steps": 4}),
        (
            "WarmupDecayLR",
            {"warmup_max_lr": 0.01, "warmup_num_steps": 3, "total_num_steps": 9, "warmup_type": "linear"},
        ),
        ("WarmupCosineLR", {"warmup_num_steps": 3, "total_num_steps": 9, "cos_min_ratio": 0.2}),
        ("OneCycle", {"cycle_min_lr": 0.001, "cycle_max_lr": 0.01, "cycle_first_step_size": 3}),
        ("LRRangeTest", {"lr_range_test_step_size": 2}),
    ],
)
def test_a_scheduler_block_gives_deepspeeds_rates(resolve, kind, params):
    file = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}, "scheduler": {"type": kind, "params": params}}
    ours = make_schedule(resolve(file), 9)
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.01)
    theirs = getattr(lr_schedules, kind)(optimizer, **params)
    for step in range(9):
        assert (ours(step).lr, ours(step).betas) == (
            optimizer.param_groups[0]["lr"],
            optimizer.param_groups[0]["betas"],
        )
        theirs.step()


OPTIONS = {"gradient_clipping": "max_grad_norm"}
PATHS = [f"{block}.{key}".lstrip(".") for block, keys in KNOWN_KEYS.items() for key in keys]
VALUES = st.sampled_from(["auto", "cpu", "", None, True, False, 0, 3, -1, 0.5, [], [1, "auto"], {}, {"enabled": True}])


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(PATHS), VALUES, min_size=1, max_size=3))
def test_any_value_in_any_key_resolves_or_is_a_users_error(tmp_path_factory, values):
    file = {}
    for path, value in sorted(values.items(), reverse=True):
        *parents, last = path.split(".")
        block = file
        for key in parents:
            block = block.setdefault(key, {})
        block[last] = value
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(file))
    try:
        resolved = resolve_settings(TrainConfig(deepspeed=str(path)), 2, [])
    except UserError as error:
        # It names the file, and a key that was given or the option that stands for it.
        named = {part for each in values for part in each.split(".")} | {OPTIONS.get(each) for each in values}
        assert named & set(re.findall(r"\w+", str(error))), error
        assert "any.json" in str(error) or named & set(OPTIONS.values()), error
    else:
        assert resolved.accumulation * resolved.micro_batch_size * 2 >= resolved.global_batch_size


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="needs a folder of other projects' configs beside the checkout")
def test_public_configs_train_on_two_ranks(language_job, tmp_path):
    files = [file for file in sorted(PUBLIC.glob("*.json")) if "nvme" not in file.name]
    cases = [language_job | {"deepspeed": file, "max_steps": 2, "output_dir": tmp_path / file.stem} for file in files]
    train_all(2, cases, tmp_path)
    assert files
    for file in files:
        losses = RunLog(tmp_path / file.stem).column("loss")
        assert len(losses) == 2 and all(map(math.isfinite, losses)), file
    assert "cuda_visible_devices has no effect" in RunLog(tmp_path / "dsexamples_imagenet_fp16_z1").text
