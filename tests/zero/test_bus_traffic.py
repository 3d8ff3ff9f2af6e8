"""What a step moves between host and device, and what it waits for, as the simulated device counts it.

Every run is in bf16, with two micro-batches a step. Unless it says otherwise, it has whole masters and a blocking
update. Sizes are in bytes per parameter.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from cases import RunLog, callback, train_all
from dstrainer.update.windows import DEVICE_WINDOWS
from dstrainer.zero.patches.host_gradients import STAGING_PARTS
from planning import plan_of
from tiny_models import tiny_llama, write_rows

# Of about one size, in 20 and in 74 tensors.
MODELS = {
    "few": {"hidden_size": 128, "intermediate_size": 1536, "num_hidden_layers": 2},
    "many": {"hidden_size": 128, "intermediate_size": 288, "num_hidden_layers": 8},
}
LAYER = 3 * 128 * 128 + 3 * 128 * 288 + 2 * 128
OFFLOAD_PRESETS = ["zero2_offload", "zero3_offload"]

# The presets' buckets and limits exceed these models. These are as small beside them as those are beside real ones.
_SCALED = {"offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 20_000, "overlap_comm": True}
_SCALED_ZERO3 = _SCALED | {
    "stage": 3,
    "stage3_prefetch_bucket_size": 20_000,
    "stage3_max_live_parameters": 2 * LAYER,
    "stage3_param_persistence_threshold": "auto",
}
_UNPINNED = {"device": "cpu", "pin_memory": False}
FILES = {
    "scaled2": _SCALED | {"stage": 2},
    "scaled3": _SCALED_ZERO3,
    "no-prefetch": _SCALED_ZERO3 | {"stage3_prefetch_bucket_size": 0},
    # As 64M is beside a layer of an 8B model.
    "below-a-layer": _SCALED_ZERO3 | {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": LAYER * 3 // 10},
    "unpinned2": _SCALED | {"stage": 2, "offload_optimizer": _UNPINNED},
    "unpinned3": _SCALED_ZERO3 | {"offload_optimizer": _UNPINNED, "offload_param": _UNPINNED},
}


@dataclass
class Measured:
    """One step of rank 0."""

    options: dict
    parameters: int

    def __post_init__(self):
        self.figures = json.loads(Path(self.options["output_dir"], "bus-0.json").read_text())

    def per_parameter(self, figure):
        return self.figures[figure] / self.parameters

    def moved(self, *words):
        sizes = [size for kind, size in self.figures["events"] if set(words) <= set(kind.split())]
        return sum(sizes) / self.parameters

    @property
    def syncs(self):
        return Counter(kind for kind, _ in self.figures["events"] if kind.startswith("sync"))


def measure(folder, ranks, runs):
    """`runs` gives each run's model, preset or file, and further options."""
    sizes = {}
    for name, shape in MODELS.items():
        model = tiny_llama(**shape)
        model.save_pretrained(folder / name)
        sizes[name] = model.num_parameters()
    for name, block in FILES.items():
        (folder / f"{name}.json").write_text(json.dumps({"zero_optimization": block}))
    shared = {
        "task.data": write_rows(folder / "rows.jsonl", [[1, 2, 3]] * 16),
        "task.pack": False,
        "precision": "bf16",
        "global_batch_size": 2 * ranks,
        "max_steps": 4,
        "split_masters": False,
        "overlap_update": False,
        "checkpoint.enabled": False,
        "callbacks": [callback("bus_probe.BusProbe")],
    }
    cases = {}
    for number, (key, (model, layout, options)) in enumerate(runs.items()):
        config = folder / f"{layout}.json" if layout in FILES else layout
        own = {"task.model": folder / model, "deepspeed": config, "output_dir": folder / f"run-{number}"}
        cases[key] = shared | own | options
    train_all(ranks, cases.values(), folder, device="sim")
    return {key: Measured(options, sizes[runs[key][0]]) for key, options in cases.items()}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    runs = {(model, preset): (model, preset, {}) for model in MODELS for preset in OFFLOAD_PRESETS}
    runs |= {name: ("many", name, {}) for name in ("scaled2", "scaled3", "unpinned2", "unpinned3", "zero3_offload_all")}
    runs |= {
        "one micro-batch": ("few", "zero2_offload", {"global_batch_size": 1}),
        "frozen": ("few", "zero3_offload_all", {"optimizer.groups": [{"pattern": "*mlp*", "frozen": True}]}),
        "not lean": ("many", "scaled2", {"lean_offload": False}),
    }
    for preset in OFFLOAD_PRESETS:
        runs["defaults", preset] = ("few", preset, {"split_masters": True, "overlap_update": True})
    for placement in ("rank0", "sharded"):
        options = {"ema.decay": 0.9, "ema.placement": placement, "optimizer.name": "adamw"}
        runs["ema", placement] = ("few", "zero3", options)
    return measure(tmp_path_factory.mktemp("alone"), 1, runs)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    runs = {name: ("many", name, {}) for name in ("scaled2", "scaled3", "no-prefetch", "below-a-layer")}
    runs |= {(model, preset): (model, preset, {}) for model in MODELS for preset in OFFLOAD_PRESETS}
    return measure(tmp_path_factory.mktemp("pair"), 2, runs)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_each_byte_crosses_the_bus_once_and_no_copy_blocks(alone, model, preset):
    step = alone[model, preset]
    assert step.moved("d2h") == step.moved("d2h", "async", "pinned") == 4
    assert step.moved("h2d", "async", "pinned") == 2
    assert step.moved("h2d") < 2.001, "the rest is the batch"
    assert step.moved("blocking") == 0


@pytest.mark.parametrize("name", ["scaled2", "scaled3"])
def test_a_rank_of_two_moves_half(pair, name):
    step = pair[name]
    assert step.moved("d2h") == step.moved("d2h", "async", "pinned") == 2
    assert step.moved("h2d", "async", "pinned") == 1
    assert step.moved("blocking") == 0


@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_syncs_do_not_grow_with_the_number_of_tensors(alone, preset):
    few, many = (alone[model, preset].syncs for model in MODELS)
    assert few == many
    assert few.pop("sync event") == STAGING_PARTS - 2, "one for each staging buffer that is filled again"
    assert few.total() == {"zero2_offload": 5, "zero3_offload": 10}[preset]


@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_nor_do_they_on_two_ranks(pair, preset):
    assert pair["few", preset].syncs == pair["many", preset].syncs


def test_without_accumulation_nothing_is_staged(alone):
    step = alone["one micro-batch"]
    assert step.moved("d2h") == step.per_parameter("pinned") == 2
    assert step.syncs.total() == 4


@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_most_of_the_norm_is_taken_before_the_backward_pass_ends(alone, preset):
    step = alone["many", preset]
    events = step.figures["events"]
    last_download = max(place for place, (kind, _) in enumerate(events) if kind == "d2h async pinned")
    assert step.moved("norm") == 1
    assert sum(size for kind, size in events[:last_download] if kind == "norm") > 0.5 * step.parameters


@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_each_windows_weights_go_up_while_the_kernel_works_on_the_next(alone, preset):
    step = alone["few", preset]
    kinds = [kind for kind, _ in step.figures["events"]]
    last_call = len(kinds) - kinds[::-1].index("kernel")
    assert set(kinds[kinds.index("kernel") : last_call]) == {"kernel", "h2d async pinned"}, "nothing waits in between"
    assert step.moved("kernel") == 1
    behind = 0
    for kind, size in step.figures["events"]:
        behind += {"kernel": size, "h2d async pinned": -size // 2}.get(kind, 0)
        assert 0 <= behind <= 2.1 * step.parameters / DEVICE_WINDOWS


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_only_the_gradient_and_its_staging_are_pinned(alone, model, preset):
    assert 2 < alone[model, preset].per_parameter("pinned") <= 2.2


@pytest.mark.parametrize("preset", OFFLOAD_PRESETS)
def test_split_masters_cost_one_download_of_the_weights_through_two_small_buffers(alone, preset):
    step = alone["defaults", preset]
    assert step.moved("d2h") == step.moved("d2h", "async", "pinned") == 4 + 2
    assert step.moved("h2d", "async", "pinned") == 2
    assert step.moved("blocking") == 0
    buffers = step.per_parameter("pinned") - alone["few", preset].per_parameter("pinned")
    assert buffers <= 2 * 2 / DEVICE_WINDOWS
    assert RunLog(step.options["output_dir"]).column("loss") == RunLog(
        alone["few", preset].options["output_dir"]
    ).column("loss")


def test_offloaded_weights_are_pinned_once_whether_trained_or_frozen(alone):
    assert 4 < alone["zero3_offload_all"].per_parameter("pinned") <= 4.2
    frozen = alone["frozen"]
    trained_share = frozen.moved("d2h") / 4
    assert frozen.per_parameter("pinned") == pytest.approx(2 + (2 + 4 / STAGING_PARTS) * trained_share, abs=0.001)
    assert frozen.moved("h2d", "pageable") < 0.001


@pytest.mark.parametrize("stage", [2, 3])
def test_nothing_is_pinned_if_the_file_says_so_and_the_result_is_the_same(alone, stage):
    unpinned, pinned = alone[f"unpinned{stage}"], alone[f"scaled{stage}"]
    assert unpinned.figures["pinned"] == 0
    assert RunLog(unpinned.options["output_dir"]).column("loss") == RunLog(pinned.options["output_dir"]).column("loss")


def test_without_lean_offload_the_masters_are_not_pinned_and_nothing_is_rounded_up(alone):
    step = alone["not lean"]
    largest = 128 * 288
    assert step.figures["pinned"] == (4 + 2 + 2) * step.parameters + 2 * largest


@pytest.mark.parametrize("name", ["scaled2", "not lean"])
def test_zero2_starts_with_one_copy_of_the_weights_on_the_device(alone, pair, name):
    assert 2 <= alone[name].per_parameter("start_up_peak") < 2.3
    assert 2 <= pair["scaled2"].per_parameter("start_up_peak") < 2.3


@pytest.mark.parametrize("name", ["scaled2", "scaled3"])
def test_gradients_do_not_pile_up_on_the_device(alone, name):
    assert alone[name].per_parameter("step_peak") < 2.4


def test_zero3_gathers_a_layer_once_for_its_recomputation_and_its_backward_pass(pair):
    def gathers(name):
        """Of a 2-byte weight in one of two micro-batches."""
        return pair[name].moved("all_gather_single") / 2 / 2

    assert gathers("scaled3") <= 2 and gathers("no-prefetch") <= 2
    assert gathers("below-a-layer") > 2.3
    written = json.loads((pair["scaled3"].options["output_dir"] / "ds_config.json").read_text())
    assert written["zero_optimization"]["stage3_max_reuse_distance"] == 2 * LAYER


@pytest.mark.parametrize("placement", ["rank0", "sharded"])
def test_the_ema_downloads_masters_into_pinned_memory_without_blocking(alone, placement):
    step = alone["ema", placement]
    assert step.moved("d2h", "async", "pinned") == 4
    assert step.moved("d2h", "blocking") < 0.001


@pytest.mark.parametrize("name", ["scaled2", "scaled3"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_plan_foretells_the_devices_peak_and_the_pinned_memory(alone, pair, ranks, name):
    step = {1: alone, 2: pair}[ranks][name]
    plan = plan_of(step.options | {"callbacks": None, "accelerator": "cuda", "ranks": ranks})
    host = plan["parts"]["host"]
    assert plan["device_bytes"] == pytest.approx(step.figures["step_peak"], rel=0.1)
    assert host["gradients"] + host["buckets"] == step.figures["pinned"]


def test_the_log_has_the_devices_peak(alone):
    step = alone["scaled2"]
    run = RunLog(step.options["output_dir"])
    assert run.column("peak_device_bytes")[-1] >= step.figures["step_peak"] and "device peak 0.0" in run.text
