"""Plain weights in, safetensors out: types, names, shards, and the formats of weights files."""

import json
import os
import pickle
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.checkpoint.formats.safetensors_header import read_header
from dstrainer.checkpoint.source import Source
from dstrainer.errors import DamagedCheckpointError, UserError
from dstrainer.export import to_safetensors as export_module
from dstrainer.export.options import ExportOptions
from dstrainer.export.to_safetensors import export_safetensors
from dstrainer.tensors.info import TensorInfo
from exporting import assert_identical, contents, export, exported, refusal
from tiny_models import tiny_llama


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="weights.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def sharded(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "model", max_shard_size="60KB")
    return tmp_path / "model"


TENSORS = st.builds(
    lambda shape, dtype: (torch.arange(torch.Size(shape).numel()) * 0.37).to(dtype).view(shape),
    st.lists(st.integers(0, 5), max_size=3),
    st.sampled_from(
        [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
    ),
)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    st.dictionaries(st.text(min_size=1, max_size=6), TENSORS, min_size=1, max_size=6),
    st.sampled_from([("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]),
    st.integers(1, 400),
)
def test_any_tensors_come_through_in_any_shards(tmp_path_factory, tensors, dtype, limit):
    folder = tmp_path_factory.mktemp("any")
    torch.save(tensors, folder / "weights.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export_module, "CHUNK_ELEMENTS", 7)
        export(folder / "weights.pt", folder / "out", "--dtype", dtype[0], "--max_shard_size", limit)
    expected = {name: own.to(dtype[1]) if own.is_floating_point() else own for name, own in tensors.items()}
    assert_identical(exported(folder / "out"), expected)
    for shard in folder.glob("out/*.safetensors"):
        entries = read_header(shard).entries.values()
        assert len(entries) == 1 or sum(entry.stop - entry.start for entry in entries) <= limit
        assert all(entry.start % entry.dtype.itemsize == 0 for entry in entries)
    again = open_weights(folder / "out")
    again.verify()
    for name, tensor in expected.items():
        start = tensor.numel() // 2
        assert torch.equal(again.read(f"model/{name}", start, tensor.numel()), tensor.flatten()[start:])


def test_a_sharded_model_is_joined_and_its_config_has_the_new_dtype(sharded, out):
    export(sharded, out, "--dtype", "fp16")
    assert sorted(contents(out)) == ["config.json", "generation_config.json", "model.safetensors"]
    model, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert_identical(model.state_dict(), {name: own.half() for name, own in tiny_llama().state_dict().items()})


def test_a_state_dict_takes_its_config_from_another_folder(saved, sharded, out):
    state = tiny_llama(seed=3).state_dict()
    backwards = {f"_orig_mod.{name}": state[name] for name in reversed(state)}
    export(saved(backwards), out, "--config_from", sharded, "--strip_prefix", "_orig_mod")
    assert state.keys() - exported(out).keys() == {"lm_head.weight"}
    assert_identical(AutoModelForCausalLM.from_pretrained(out).state_dict(), state)


def test_a_config_of_diffusers_names_the_file_and_unties(saved, tmp_path, out):
    (tmp_path / "config.json").write_text('{"_diffusers_version": "0.43.0"}', encoding="utf-16")
    weight = torch.ones(2)
    export(saved({"first": weight, "second": weight}), out)
    assert sorted(contents(out)) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert exported(out).keys() == {"first", "second"}


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("wrapper", ["state_dict", "module", "model"])
def test_wrapped_state_dicts_with_views(saved, wrapper, archive, out):
    whole = torch.arange(12.0).view(3, 4)
    state = {"whole": whole, "turned": whole.T, "row": whole[0], "column": whole[:, 1], "sparse": whole.to_sparse()}
    file = saved({wrapper: state, "epoch": 3}, _use_new_zipfile_serialization=archive)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:
        # The newest releases of torch open only archives safely.
        assert not archive and "from before torch 1.6 that you trust" in refusal(file, out)
        return
    export(file, out)
    assert_identical(exported(out), state | {"sparse": whole})


def test_a_value_that_overflows_is_named(saved, out):
    fine = {"mask": torch.tensor([-torch.inf, 65504.0])}
    said = refusal(saved(fine | {"big.weight": torch.tensor([torch.nan, -7e4])}), out, "--dtype", "fp16")
    assert "big.weight" in said and "-70000" in said
    export(saved(fine), out, "--dtype", "fp16")
    assert_identical(exported(out), {"mask": fine["mask"].half()})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--strip_prefix", "nope."], "begins no name"),
        (["--strip_prefix", "a."], "a.b without a name of its own"),
        (["--weights", "ema"], "no EMA"),
        (["--network", "teacher"], "Choose from: model"),
        (["--max_shard_size", "large"], "--max_shard_size large"),
        (["--max_shard_size", "0"], "--max_shard_size 0"),
        (["--dtype", "int8"], "--dtype"),
        (["--config_from", "nowhere"], "--config_from nowhere"),
        (["--stage", "2"], "--stage applies"),
        (["--format", "deepspeed-universal"], "needs --stage"),
        (["--format", "deepspeed-universal", "--stage", "2", "--dtype", "bf16"], "--dtype does not apply"),
        (["--format", "deepspeed-universal", "--stage", "2"], "no Adam state"),
    ],
)
def test_options_that_do_not_fit(saved, options, cause, out):
    assert cause in refusal(saved({"b": torch.ones(1), "a.b": torch.zeros(1)}), out, *options)


@pytest.mark.parametrize(("size", "count"), [("5GB", 5 * 10**9), ("1.5 kib", 1536), ("2M", 2 * 10**6), (17, 17)])
def test_sizes(size, count):
    assert ExportOptions(max_shard_size=size).max_shard_bytes == count


def test_a_pickle_without_a_state_dict(saved, out):
    assert "no state dict" in refusal(saved([torch.ones(1)]), out)
    assert "torch.nn.modules.linear.Linear" in refusal(saved(torch.nn.Linear(1, 1)), out)


@pytest.mark.parametrize("absolute", [True, False])
def test_an_index_that_points_outside_its_folder(sharded, absolute, tmp_path, out):
    index = sharded / "model.safetensors.index.json"
    shard = min(sharded.glob("*.safetensors"))
    outside = shard.rename(tmp_path / shard.name)
    index.write_text(index.read_text().replace(shard.name, str(outside) if absolute else f"../{shard.name}"))
    assert f"{index} points outside its folder" in refusal(sharded, out)


def test_damaged_shards(sharded, out):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    save_file({"stranger": torch.ones(1)}, second)
    assert f"{second} and model.safetensors.index.json come from different saves" in refusal(sharded, out)
    os.truncate(first, first.stat().st_size - 1)
    assert f"{first} is damaged: it is cut short" in refusal(sharded, out)
    first.unlink()
    assert f"{first} is missing" in refusal(sharded, out)
    (sharded / "model.safetensors.index.json").write_text("[" * 100_000)
    assert "index.json is not valid JSON" in refusal(sharded, out)
    (sharded / "model.safetensors.index.json").unlink()
    assert "index is missing" in refusal(sharded, out)


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 1},
        {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}},
        {"a": {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]}},
        {"a": {"dtype": "F31", "shape": [1], "data_offsets": [0, 4]}},
        {name: {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} for name in "ab"},
    ],
)
def test_a_header_that_does_not_describe_its_file(header, tmp_path):
    text = json.dumps(header).encode()
    (tmp_path / "bad.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(4))
    with pytest.raises(DamagedCheckpointError, match=r"bad\.safetensors is damaged"):
        read_header(tmp_path / "bad.safetensors")


@dataclass(kw_only=True)
class Constants(Source):
    """Each tensor is filled with its place in the list."""

    def read(self, key, start, stop, *, ema=False):
        return torch.full([stop - start], float(list(self.tensors).index(key)))

    def files(self):
        return []

    def verify(self):
        raise NotImplementedError


def test_several_networks(tmp_path):
    frozen, trained = (TensorInfo((1,), torch.float32, role) for role in ("frozen", "trained"))
    tensors = {"teacher/stem": replace(frozen, aliases=("student/base",)), "student/head": trained}
    source = Constants(path=tmp_path, format="test", tensors=tensors)
    student = {"base": torch.zeros(1), "head": torch.ones(1)}
    export_safetensors(source, tmp_path / "one", ExportOptions())
    assert_identical(exported(tmp_path / "one"), student)
    export_safetensors(source, tmp_path / "chosen", ExportOptions(network="teacher"))
    assert_identical(exported(tmp_path / "chosen"), {"stem": torch.zeros(1)})
    tensors["critic/head"] = trained
    for limit in (4, 400):
        export_safetensors(source, tmp_path / "one", ExportOptions(force=True, max_shard_size=limit))
    assert sorted(contents(tmp_path / "one")) == [
        "critic",
        "critic/model.safetensors",
        "student",
        "student/model.safetensors",
    ]
    assert_identical(exported(tmp_path / "one/student"), student)
    tensors["../head"] = trained
    with pytest.raises(UserError, match="outside the output folder"):
        export_safetensors(source, tmp_path / "three", ExportOptions())
