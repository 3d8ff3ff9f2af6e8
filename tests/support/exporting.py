"""Run `dstrainer export`, and look at what it wrote through the safetensors library."""

import contextlib
import functools
import io

import torch
from safetensors.torch import load_file

from dstrainer.cli import main
from launching import SUPPORT, run_ranks


def deepspeed_saves(tmp_path_factory):
    """The folder of deepspeed_saves_script.py, made once for all the tests. None of them may change it."""
    return _saved_in(tmp_path_factory.getbasetemp() / "deepspeed-saves")


@functools.cache
def _saved_in(folder):
    folder.mkdir()
    run_ranks(3, [SUPPORT / "deepspeed_saves_script.py", folder])
    return folder


def _run(words):
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(said):
        status = main(["export", *map(str, words)])
    return status, said.getvalue()


def export(checkpoint, out, *options):
    """What the command printed."""
    status, said = _run([checkpoint, out, *options])
    assert status == 0, said
    return said


def refusal(checkpoint, out, *options):
    """The one message of an export that fails and changes nothing."""
    before = contents(out.parent)
    status, said = _run([checkpoint, out, *options])
    assert status == 2, said
    assert said.lower().count("error:") == 1 and "Traceback" not in said
    assert contents(out.parent) == before
    return said


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def exported(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def as_fp32(weights):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
