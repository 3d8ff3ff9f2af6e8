"""An export appears whole or not at all, and replaces only what it should."""

import itertools
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from dstrainer.checkpoint.formats.plain_weights import open_weights
from dstrainer.errors import UserError
from dstrainer.export.staging import staged
from exporting import contents, deepspeed_saves, export, exported, refusal
from forking import forked_process

SHARDS = ("--max_shard_size", "40")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def weights(tmp_path):
    """Two files whose tensors are all 0, and all 1."""
    for value in (0, 1):
        torch.save({name: torch.full([10], float(value)) for name in "abc"}, tmp_path / f"{value}.pt")
    return tmp_path / "0.pt", tmp_path / "1.pt"


def values(folder):
    return {value for tensor in exported(folder).values() for value in tensor.tolist()}


def test_force_replaces_the_model_and_nothing_else(weights, out):
    export(weights[0], out, *SHARDS)
    own = {"README.md": b"mine", "config.json": b"{}", "vae.safetensors.txt": b"", "training_args.bin": b"old"}
    for name, data in (own | {"adapter_config.json": b"{}"}).items():
        (out / name).write_bytes(data)
    assert "--force" in refusal(weights[1], out)
    export(weights[1], out, "--force")
    assert values(out) == {1}
    assert {name: data for name, data in contents(out).items() if name != "model.safetensors"} == own
    export(weights[0], out, "--force", *SHARDS)
    assert values(out) == {0} and not (out / "model.safetensors").exists()


OTHER_MODEL = (
    "config.json generation_config.json tokenizer.json tokenizer_config.json vocab.json merges.txt chat_template.jinja "
    "pytorch_model.bin pytorch_model-00001-of-00002.bin pytorch_model.bin.index.json model.fp16.safetensors tf_model.h5"
)


def write_other_model(folder):
    folder.mkdir()
    for name in (*OTHER_MODEL.split(), "README.md", "modeling_mine.py"):
        (folder / name).write_text('{"model_type": "other"}')


def test_force_leaves_nothing_of_another_model(weights, out, tmp_path):
    write_other_model(out)
    (tmp_path / "config.json").write_text('{"model_type": "new"}')
    export(weights[1], out, "--force")
    assert sorted(contents(out)) == ["README.md", "config.json", "model.safetensors", "modeling_mine.py"]
    assert b"new" in contents(out)["config.json"]


def test_weights_without_a_config_name_what_stays(weights, out):
    write_other_model(out)
    assert "Check that they fit it: chat_template.jinja, config.json" in export(weights[1], out, "--force")
    assert {"tokenizer.json", "config.json"} <= contents(out).keys() and not list(out.glob("*.bin*"))


def test_a_model_that_is_converted_in_its_own_folder_keeps_its_files(weights, out):
    write_other_model(out)
    shutil.copy(weights[1], out / "pytorch_model.bin")
    before = contents(out).keys()
    export(out / "pytorch_model.bin", out, "--force")
    assert contents(out).keys() == before | {"model.safetensors"}


def test_the_source_is_never_replaced(weights, out, tmp_path):
    export(weights[0], out, *SHARDS)
    (tmp_path / "link").symlink_to(out)
    for target in (out, tmp_path / "link"):
        assert "which it is made from" in refusal(out, target, "--force", "--dtype", "bf16")


def test_a_checkpoint_of_deepspeed_is_never_replaced(tmp_path_factory, out):
    out.mkdir()
    (out / "zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    options = ("--force", "--format", "deepspeed-universal", "--stage", "2")
    assert "never replaces" in refusal(deepspeed_saves(tmp_path_factory) / "zero2", out, *options)


def test_places_that_are_no_folder(weights, tmp_path):
    assert "is a file" in refusal(*weights, "--force")
    assert "an export is a folder" in refusal(weights[0], tmp_path / "model.safetensors")
    assert "Cannot write" in refusal(weights[0], weights[1] / "below")


def test_the_current_folder_and_missing_parents(weights, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    export(weights[0], ".")
    export(weights[1], "new/deep er/ü")
    assert (values(Path()), values(out / "new/deep er/ü")) == ({0}, {1})


def test_two_exports_do_not_share_a_folder(weights, out):
    with staged(out, force=False, protected=[]):
        assert "Another export" in refusal(weights[0], out)


@pytest.mark.parametrize("options", [[], ["--format", "deepspeed-universal", "--stage", "3"]])
@pytest.mark.parametrize("existing", [True, False])
def test_a_disk_that_takes_no_more(tmp_path_factory, tmp_path, existing, options):
    checkpoint, out = deepspeed_saves(tmp_path_factory) / "zero3", tmp_path / "new/out"
    if existing:
        export(checkpoint, out, *options)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        said = refusal(checkpoint, out, "--force", *options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {out}: File too large" in said
    assert contents(tmp_path) == before


def export_until_killed(call_number, *words):
    """Dies at the given one of its calls that flush, move or remove a file."""
    calls = itertools.count()

    def mortal(function):
        def call(*arguments, **options):
            if next(calls) == call_number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, mortal(getattr(os, name)))
    export(*words)


def loadable_values(folder):
    try:
        source = open_weights(folder)
    except UserError:
        return None
    return source and [source.read(f"model/{name}", 0, 1).item() for name in "abc"]


@pytest.mark.parametrize(("old", "new"), [(None, SHARDS), (SHARDS, SHARDS), (SHARDS, ()), ((), SHARDS), ((), ())])
def test_killed_at_any_moment(weights, tmp_path, old, new):
    for call_number in itertools.count():
        out = tmp_path / str(call_number) / "out"
        if old is not None:
            export(weights[0], out, *old)
        words = (weights[1], out, "--force", *new)
        # A fork of this process could inherit a lock that one of its threads holds.
        child = forked_process(export_until_killed, call_number, *words, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode in (0, -signal.SIGKILL)
        found = loadable_values(out)
        assert found in ([0, 0, 0], [1, 1, 1]) or (found is None and SHARDS in (old, new))
        assert old is not None or found or not out.exists()
        export(*words)
        assert values(out) == {1} and not list(out.parent.rglob(".*"))
        if child.exitcode == 0:
            break
    assert call_number > 3


@pytest.mark.parametrize("old", [(), SHARDS])
def test_killed_while_it_replaces_a_tokenizer(weights, tmp_path, old):
    for value, names in enumerate([("vocab.json", "tokenizer_config.json"), ("tokenizer_config.json",)]):
        (tmp_path / f"files-{value}").mkdir()
        for name in ("config.json", *names):
            (tmp_path / f"files-{value}" / name).write_text(json.dumps({"architectures": [value]}))
    for call_number in itertools.count():
        out = tmp_path / str(call_number)
        export(weights[0], out, "--config_from", tmp_path / "files-0", *old)
        before = contents(out)
        words = (weights[1], out, "--force", "--config_from", tmp_path / "files-1")
        child = forked_process(export_until_killed, call_number, *words, daemon=True)
        child.start()
        child.join(120)
        found, left = loadable_values(out), contents(out)
        export(*words)
        after = contents(out)
        assert sorted(after) == ["config.json", "model.safetensors", "tokenizer_config.json"]
        if found:
            visible = {name: data for name, data in left.items() if not name.startswith(".")}
            assert visible == (after if found == [1, 1, 1] else before)
        if child.exitcode == 0:
            break
    assert call_number > 3
