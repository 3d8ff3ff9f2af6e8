"""Each key of a DeepSpeed file trains as the run without it does, or is refused in one message."""

import json
import re
from pathlib import Path

import pytest

from cases import RunLog, train_all, train_on_ranks
from dstrainer.zero.config.read import assign
from dstrainer.zero.config.validate import KNOWN_KEYS, WITHOUT_EFFECT, ZERO
from toy_task import TOY

RUN = TOY | {"max_steps": 2, "optimizer.name": "adamw", "checkpoint.enabled": False, "micro_batch_size": 3}
ON = {"enabled": True}
# A value other than its default for each key that is not simply set to true.
VALUES = {
    "communication_data_type": "fp32",
    "seq_parallel_communication_data_type": "bf16",
    "gradient_predivide_factor": 2.0,
    "gradient_allreduce_op": "sum",
    "steps_per_print": 1,
    "log_level": "ERROR",
    "timers": {"throughput": ON},
    "flops_profiler": ON | {"profile_step": 1},
    "comms_logger": ON,
    "aio": {"block_size": 4096},
    "vocabulary_size": 7,
    "sequence_parallel_size": 2,
    "data_parallel_size": 2,
    "pipeline": {"stages": 2},
    "tensor_parallel": {"autotp_size": 2},
    "weight_quantization": {"post_init_quant": {}},
    **dict.fromkeys(["tensorboard", "wandb", "comet", "csv_monitor", "torch_autocast", "autotuning"], ON),
    **dict.fromkeys(["hybrid_engine", "data_efficiency", "expert_parallel", "quantization"], ON),
    "data_types.grad_accum_dtype": "fp32",
    "data_types.param_dtype": "fp16",
    "data_types.buffer_dtype": "fp32",
    "data_types.keep_in_fp32_modules": ["gain"],
    f"{ZERO}.zenflow": {},
    f"{ZERO}.reflow": {},
    f"{ZERO}.leaf_module": {"classes": ["Student"]},
    f"{ZERO}.zero_hpz_partition_size": 2,
    f"{ZERO}.stage3_module_granularity_threshold": 100_000,
    f"{ZERO}.module_granularity_threshold": 10,
}
# These make the run what it is, and have tests of their own.
TESTED_ELSEWHERE = re.compile(
    rf"train_.*|gradient_(accumulation_steps|clipping)|(optimizer|scheduler)(\..*)?|[bf]p?f?16(\.enabled)?|compile"
    rf"|data_types|{ZERO}(\.stage|\.offload_(optimizer|param)(\.device)?)?|(tensorboard|wandb|comet|csv_monitor)\..*"
)
# No stage has a say in these. The last collects garbage at every hook.
ON_ONE_LAYOUT = re.compile(r"compile|fp16|bf16|memory_breakdown")
PATHS = [f"{block}.{key}".lstrip(".") for block, keys in KNOWN_KEYS.items() for key in keys]
OFFLOAD = {"device": "cpu"}
LAYOUTS = {
    "zero2": {"stage": 2, "offload_optimizer": OFFLOAD},
    "zero3": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD},
}


def settings():
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.zero import config, offload_config

    models = {
        ZERO: config.DeepSpeedZeroConfig,
        f"{ZERO}.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        f"{ZERO}.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "fp16": DeepSpeedFP16Config,
        "bf16": DeepSpeedBF16Config,
    }
    defaults = {
        f"{block}.{name}": field.default
        for block, model in models.items()
        for key, field in model.model_fields.items()
        for name in (key, field.alias)
    }
    for path in PATHS:
        if TESTED_ELSEWHERE.fullmatch(path) or path in WITHOUT_EFFECT:
            continue
        default = defaults.get(path)
        if path in VALUES:
            yield path, VALUES[path]
        elif isinstance(default, bool | None):
            yield path, "/nowhere" if path.endswith("path") else not default
        else:
            yield path, 2 if isinstance(default, int) else 0.5
        # What a YAML habit or a typo gives.
        if "." not in path:
            yield path, "inf"


def sweep(folder, layouts, ranks=2, **options):
    """The settings that neither train as the plain run does nor are refused by name."""
    chosen = [
        (name, path, value)
        for name in layouts
        for path, value in [("", None), *settings()]
        if name == next(iter(layouts)) or not ON_ONE_LAYOUT.match(path)
    ]
    cases = []
    for number, (name, path, value) in enumerate(chosen):
        file = json.loads(json.dumps({ZERO: layouts[name]}))
        if path:
            assign(file, path, value)
        (folder / f"{number}.json").write_text(json.dumps(file))
        files = {"deepspeed": folder / f"{number}.json", "output_dir": folder / str(number), "disks": [folder] * ranks}
        cases.append(RUN | options | files)
    wrong = []
    trained = 0
    for (name, path, value), case, outcome in zip(
        chosen, cases, train_on_ranks(ranks, cases, folder, WANDB_MODE="disabled"), strict=True
    ):
        if outcome != "finished":
            if not (outcome.startswith("UserError") and path.rpartition(".")[2] in outcome and path):
                wrong.append((name, path, value, outcome))
            continue
        trained += 1
        figures = [RunLog(Path(case["output_dir"])).column(column) for column in ("loss", "grad_norm")]
        if not path:
            plain = [pytest.approx(each, rel=1e-5) for each in figures]
        elif figures != plain:
            wrong.append((name, path, value, figures))
    return wrong, trained


@pytest.mark.parametrize("ranks", [1, 2])
def test_modules_that_deepspeed_makes_leaves_of(language_job, tmp_path, ranks):
    """From the whole task down to each layer's parts."""
    thresholds = (0, 100_000, 1900, 1500)
    cases = []
    for threshold in thresholds:
        file = {ZERO: {"stage": 3, "stage3_module_granularity_threshold": threshold}, "steps_per_print": "inf"}
        (tmp_path / f"{threshold}.json").write_text(json.dumps(file))
        places = {"deepspeed": tmp_path / f"{threshold}.json", "output_dir": tmp_path / str(threshold)}
        cases.append(language_job | places | {"max_steps": 3, "precision": "fp32", "optimizer.lr": 0.01})
    train_all(ranks, cases, tmp_path)
    plain, *others = (RunLog(tmp_path / str(threshold)).column("grad_norm") for threshold in thresholds)
    assert others == [pytest.approx(plain, rel=1e-4)] * 3


def test_every_key(tmp_path):
    wrong, trained = sweep(tmp_path, LAYOUTS)
    assert wrong == []
    assert trained > 100
