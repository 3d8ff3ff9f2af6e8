"""DeepSpeed configs beyond the presets."""

import json

_OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
_EXTRA = {
    "zero1_offload": {"stage": 1, **_OFFLOAD},
    "round_robin": {"stage": 2, "round_robin_gradients": True, "reduce_bucket_size": 3000, **_OFFLOAD},
    "aligned": {"stage": 2, "parameter_alignment": True, "overlap_comm": True, "reduce_bucket_size": 3000},
    "sub_groups": {"stage": 3, "sub_group_size": 1500, "stage3_param_persistence_threshold": 0, **_OFFLOAD},
}
PRESETS = ["zero0", "zero1", "zero2", "zero2_offload", "zero3", "zero3_offload", "zero3_offload_all"]
ALL = [*PRESETS, *_EXTRA]
_EXTRA["device_sub_groups"] = {"stage": 3, "sub_group_size": 1500}
_EXTRA["all_reduced"] = {"stage": 3, "reduce_scatter": False, "reduce_bucket_size": 3000, **_OFFLOAD}
_EXTRA["tied_leaf"] = {"stage": 3, "leaf_module": {"name_suffixes": ["second"]}, **_OFFLOAD}
_EXTRA["kept_in_fp32"] = {"stage": 3, **_OFFLOAD}
_DATA_TYPES = {"kept_in_fp32": {"keep_in_fp32_modules": ["gain"]}}


def layout(name, folder):
    """The value of --deepspeed."""
    if name in PRESETS:
        return name
    path = folder / f"{name}.json"
    path.write_text(json.dumps({"zero_optimization": _EXTRA[name], "data_types": _DATA_TYPES.get(name, {})}))
    return str(path)
