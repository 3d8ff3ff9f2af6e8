"""Every internal of DeepSpeed that dstrainer relies on. Run this first when raising the bound on its version."""

import ast
import configparser
import importlib
import inspect
import re
from operator import attrgetter
from pathlib import Path

import deepspeed
import pytest
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from packaging.requirements import Requirement

from cases import train_here
from dstrainer import Callback
from toy_task import TOY

ROOT = Path(__file__).parents[2]

MODULE_ATTRIBUTES = {
    "deepspeed": ["initialize", "TORCH_DISTRIBUTED_DEFAULT_PORT"],
    "deepspeed.moe.utils": ["has_moe_layers"],
    "deepspeed.ops": ["__compatible_ops__"],
    "deepspeed.comm.comm": ["cdb"],
    "deepspeed.compile.config": ["CompileConfig"],
    "deepspeed.monitor.config": ["CometConfig", "CSVConfig", "TensorBoardConfig", "WandbConfig"],
    "deepspeed.runtime": ["lr_schedules"],
    "deepspeed.runtime.lr_schedules": ["VALID_LR_SCHEDULES"],
    "deepspeed.runtime.config": [
        "DeepSpeedConfig",
        "DeepSpeedConfigError",
        "_REMOVED_TOP_LEVEL_CONFIG_KEYS",
        "_REMOVED_ZERO_CONFIG_KEYS",
    ],
    "deepspeed.runtime.precision_config": ["DeepSpeedBF16Config", "DeepSpeedFP16Config"],
    "deepspeed.runtime.zero.stage3": ["DeepSpeedZeroOptimizer_Stage3"],
    "deepspeed.runtime.zero.stage_1_and_2": ["DeepSpeedZeroOptimizer"],
    "deepspeed.runtime.engine": ["MEMORY_OPT_ALLREDUCE_SIZE"],
    "deepspeed.runtime.utils": ["all_gather_dp_groups", "combine_grad_norm_groups"],
    "deepspeed.runtime.zero.utils": ["get_norm_dtype"],
    "deepspeed.runtime.zero.config": ["DeepSpeedZeroConfig"],
    "deepspeed.runtime.zero.offload_config": ["DeepSpeedZeroOffloadOptimizerConfig", "DeepSpeedZeroOffloadParamConfig"],
    "deepspeed.accelerator": ["get_accelerator"],
}
_SCALER = ["cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"]
_SHARDED = [
    "initialize_optimizer_states",
    "unscale_and_clip_grads",
    "step",
    "overflow",
    "optimizer",
    "clip_grad",
    "destroy",
    "zero_grad",
    "_global_grad_norm",
    "complete_grad_norm_calculation_for_cpu_offload",
    "norm_for_param_grads",
    "loss_scaler.update_scale",
    "loss_scaler.raise_error_at_min_scale",
    *(f"loss_scaler.{name}" for name in _SCALER),
]
OPTIMIZER_ATTRIBUTES = {
    "zero0": [
        "unscale_and_clip_grads",
        "param_groups",
        "fp16_groups",
        *(f"loss_scale_config.{name}" for name in _SCALER),
    ],
    "zero2_offload": [
        *_SHARDED,
        "single_partition_of_fp32_groups",
        "parallel_partitioned_bit16_groups",
        "round_robin_bit16_groups",
        "round_robin_bit16_offsets",
        "bit16_groups_flat",
        "param_buffer_of_bit16_for_cpu_offload_groups",
        "real_dp_process_group",
        "nccl_start_alignment_factor",
        "allgather_bucket_size",
        "set_norm_for_param_grad_in_gpu",
        "get_param_gradient_attribute",
        "get_param_id",
        "grad_position",
        "get_data_parallel_partitions",
        "flatten_dense_tensors_aligned",
        "temp_grad_buffer_for_cpu_offload",
        "temp_grad_buffer_for_gpu_offload",
        "accumulated_grads_in_cpu",
        "process_gradients",
        "reduce_ipg_grads",
        "copy_grads_in_partition",
        "bit16_groups",
        "partition_gradients",
        "overlap_comm",
        "reduce_ready_partitions_and_remove_grads",
        "reduce_independent_p_g_buckets_and_remove_grads",
        "overlapping_partition_gradients_reduce_epilogue",
        "get_gradient_for_reduction",
        "use_grad_accum_attribute",
        "_fill_param_grad_accum_attribute",
        "setup_buckets",
        "_update_model_bit16_weights",
    ],
    "zero3_offload": [
        *_SHARDED,
        "fp16_groups",
        "fp32_partitioned_groups_flat",
        "fp16_partitioned_groups_flat",
        "grad_position",
        "averaged_gradients",
        "_create_fp32_partitions",
        "_create_param_groups_fp16_flat_cpu_memory",
        "param_groups_fp16_flat_cpu_memory",
        "trainable_param_groups",
        "_setup_for_real_optimizer",
        "reduce_ready_partitions_and_remove_grads",
        "partition_grads",
        "_pre_step",
        "get_param_id",
        "parameter_offload.partition_all_parameters",
        "invalidate_secondary_tensor",
        "persistent_parameters",
        "_constant_buffered_norm2",
        "leaf_parameters",
        "_leaf_module_hooks",
        "overlapping_partition_gradients_reduce_epilogue",
        "independent_gradient_partition_epilogue",
        "parameter_offload.pre_sub_module_forward_function",
        "parameter_offload.pre_sub_module_backward_function",
    ],
}
# Those of both ZeRO optimizers' base class, and of the engine, that a script's engine replaces or sets.
BASE_ATTRIBUTES = ["backward_prologue", "backward_epilogue"]
ENGINE_ATTRIBUTES = ["basic_optimizer", "client_optimizer", "config", "lr_scheduler", "_load_zero_checkpoint"]
SHARDED_PARAMETER_ATTRIBUTES = ["ds_id", "ds_shape", "ds_numel", "ds_tensor", "partition_numel", "all_gather"]


def test_the_installed_version_is_within_a_bound_of_one_minor_version():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    bound = Requirement(re.search(r"^deepspeed.*", setup["options"]["install_requires"], re.MULTILINE)[0]).specifier
    major, minor, _ = deepspeed.__version__.split(".", 2)
    assert deepspeed.__version__ in bound and f"{major}.{int(minor) + 1}.0" not in bound


@pytest.mark.parametrize("module", MODULE_ATTRIBUTES)
def test_modules(module):
    assert [name for name in MODULE_ATTRIBUTES[module] if not hasattr(importlib.import_module(module), name)] == []


@pytest.mark.parametrize("preset", OPTIMIZER_ATTRIBUTES)
def test_live_engines(tmp_path, preset):
    class Look(Callback):
        def on_start(self, trainer):
            optimizer = trainer._run.engine._deepspeed.optimizer
            attrgetter(*OPTIMIZER_ATTRIBUTES[preset])(optimizer)
            if preset == "zero3_offload":
                attrgetter(*SHARDED_PARAMETER_ATTRIBUTES)(trainer.networks["student"].gain)
            self.source = inspect.getsource(type(optimizer))

    look = Look()
    train_here(TOY | {"deepspeed": preset, "precision": "fp16", "max_steps": 1, "output_dir": tmp_path}, look)
    for name in OPTIMIZER_ATTRIBUTES[preset]:
        # One that we have set would be there even if DeepSpeed no longer used it.
        assert re.search(rf"\b{name.partition('.')[0]}\b", look.source), name
    calls = re.findall(r"self\.unscale_and_clip_grads\((.*)\)", look.source)
    assert any(call.endswith("global_grad_norm") for call in calls), "the norm must be the last argument"
    assert "deepspeed_shm_comm" in inspect.getsource(deepspeed.ops.op_builder.cpu.comm)


def test_the_accelerator_and_the_making_of_zero2s_masters():
    attrgetter("register_host_memory", "unregister_host_memory", "pin_memory", "available_memory")(get_accelerator())
    assert "[partition_id].detach().clone().to(" in inspect.getsource(DeepSpeedZeroOptimizer.__init__)


def test_the_engine_calls_what_a_scripts_engine_replaces():
    source = inspect.getsource(deepspeed.DeepSpeedEngine)
    for name in (*ENGINE_ATTRIBUTES, *(f"optimizer.{name}()" for name in (*BASE_ATTRIBUTES, "step", "state_dict"))):
        assert f"self.{name}" in source, name
    arguments = inspect.signature(deepspeed.DeepSpeedEngine._load_zero_checkpoint).parameters
    assert list(arguments) == ["self", "load_dir", "tag", "load_optimizer_states"]


def test_the_lists_above_are_complete_and_only_zero_imports_deepspeed():
    listed = {part for names in OPTIMIZER_ATTRIBUTES.values() for name in names for part in name.split(".")}
    listed |= set(BASE_ATTRIBUTES)
    for file in (ROOT / "dstrainer").rglob("*.py"):
        text = file.read_text()
        assert set(re.findall(r"\bwrapper\.([a-z_]\w+)", text)) <= listed, file
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "deepspeed":
                assert {alias.name for alias in node.names} <= set(MODULE_ATTRIBUTES[node.module]), file
        assert file.is_relative_to(ROOT / "dstrainer" / "zero") or not re.search(
            r"^\s*(import|from) deepspeed\b", text, re.MULTILINE
        ), file
