"""A checkpoint of DeepSpeed that cannot be read gives one message, status 2 and no output."""

import os
import shutil

import pytest
import torch

from dstrainer.checkpoint.formats.deepspeed import find
from dstrainer.checkpoint.formats.deepspeed.find import open_deepspeed
from dstrainer.errors import DamagedCheckpointError
from exporting import deepspeed_saves, refusal

OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
SINGLE_MODEL = "mp_rank_00_model_states.pt"
FILES = [
    *(("zero2/global_step2", name) for name in (SINGLE_MODEL, OPTIMIZER.format(0), OPTIMIZER.format(2))),
    *(("zero3/global_step2", name.format(rank)) for name in (MODEL, OPTIMIZER) for rank in (0, 2)),
    ("zero1_bf16/global_step2", "bf16_" + OPTIMIZER.format(1)),
    ("universal2/universal", "zero/up.weight/exp_avg.pt"),
    ("universal3/universal", "zero/up.weight/fp32.pt"),
    ("universal3/universal", MODEL.format(1)),
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return deepspeed_saves(tmp_path_factory)


@pytest.fixture
def copy(saves, tmp_path):
    return lambda name: shutil.copytree(saves / name, tmp_path / "copy")


@pytest.mark.parametrize(("save", "name"), FILES)
def test_a_missing_file(copy, save, name, tmp_path):
    folder = copy(save)
    (folder / name).unlink()
    assert f"{folder / name} is missing" in refusal(folder, tmp_path / "out")


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
@pytest.mark.parametrize(("save", "name"), FILES)
def test_a_cut_file(copy, save, name, share, tmp_path):
    folder = copy(save)
    os.truncate(folder / name, int((folder / name).stat().st_size * share))
    assert f"{folder / name} is cut short" in refusal(folder, tmp_path / "out")


@pytest.mark.parametrize("save", ["zero2/global_step2", "zero3/global_step2"])
def test_no_optimizer_file_at_all(copy, save, tmp_path):
    folder = copy(save)
    for path in folder.glob("*_optim_states.pt"):
        path.unlink()
    assert f"{OPTIMIZER.format(0)} is missing" in refusal(folder, tmp_path / "out")


@pytest.mark.parametrize(
    ("save", "other", "name"),
    [
        ("zero2/global_step2", "zero2/global_step10", OPTIMIZER.format(1)),
        ("zero2/global_step2", "zero2/global_step10", SINGLE_MODEL),
        ("zero2/global_step2", "zero2_other_run/global_step2", OPTIMIZER.format(2)),
        ("zero2/global_step2", "zero2_other_run/global_step2", SINGLE_MODEL),
        ("zero2/global_step2", "zero3/global_step2", OPTIMIZER.format(1)),
        ("zero2/global_step2", "zero1_bf16/global_step2", "bf16_" + OPTIMIZER.format(1)),
        ("zero3/global_step2", "zero3/global_step10", OPTIMIZER.format(0)),
        ("zero3/global_step2", "zero3/global_step10", MODEL.format(2)),
        ("zero3/global_step2", "zero2/global_step2", SINGLE_MODEL),
    ],
)
def test_files_of_two_saves(saves, copy, save, other, name, tmp_path):
    folder = copy(save)
    shutil.copy(saves / other / name, folder)
    said = refusal(folder, tmp_path / "out")
    assert "different saves" in said and name in said


def test_deepspeeds_own_conversion_of_round_robin_order(saves, tmp_path):
    converted = torch.load(saves / "universal_round_robin/universal/zero/up.weight/fp32.pt")["param"]
    assert not torch.equal(converted, torch.load(saves / "universal_round_robin.pt")["weights"]["up.weight"])
    assert "scrambled" in refusal(saves / "universal_round_robin", tmp_path / "out")


def test_a_flipped_bit_fails_verification(copy):
    path = copy("zero3/global_step2") / OPTIMIZER.format(1)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamagedCheckpointError, match=f"{path.name}.*checksum"):
        open_deepspeed(path.parent).verify()


def test_a_pickle_that_needs_another_class(saves, tmp_path):
    assert "fractions.Fraction" in refusal(saves / "zero2_foreign_class", tmp_path / "out")


def test_a_pickle_cannot_run_code(copy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    folder = copy("zero2/global_step2")
    torch.save(MakesAFolder(), folder / SINGLE_MODEL)
    assert "posix.mkdir" in refusal(folder, tmp_path / "out")
    assert not (tmp_path / "made").exists()


def test_a_pickle_of_something_else(copy, tmp_path):
    folder = copy("zero2/global_step2")
    torch.save([1, 2], folder / OPTIMIZER.format(1))
    assert "do not hold what DeepSpeed" in refusal(folder, tmp_path / "out")


@pytest.mark.parametrize(("case", "kind"), [("experts", "expert"), ("pipeline", "pipeline")])
def test_other_kinds_of_parallelism(saves, case, kind, tmp_path):
    assert f"{kind} parallelism" in refusal(saves / case, tmp_path / "out")


def test_tensor_parallelism(copy, tmp_path):
    folder = copy("zero2/global_step2")
    shutil.copy(folder / SINGLE_MODEL, folder / "mp_rank_01_model_states.pt")
    assert "tensor parallelism" in refusal(folder, tmp_path / "out")


@pytest.mark.parametrize("tag", ["global_step7", "../elsewhere", ""])
def test_latest_names_no_checkpoint(copy, tag, tmp_path):
    folder = copy("zero2")
    (folder / "latest").write_text(tag)
    assert f"{folder / 'latest'} names {tag!r}" in refusal(folder, tmp_path / "out")


def test_a_wrong_folder(saves, tmp_path, monkeypatch):
    (tmp_path / "notes/old").mkdir(parents=True)
    assert "holds no checkpoint" in refusal(tmp_path / "notes", tmp_path / "out")
    assert "does not exist" in refusal(tmp_path / "nothing", tmp_path / "out")
    assert "several runs" in refusal(saves, tmp_path / "out")
    monkeypatch.setattr(find, "MAX_FOLDERS", 1)
    assert "folders to search" in refusal(tmp_path / "notes", tmp_path / "out")


def test_two_models_of_accelerate(copy, tmp_path):
    folder = copy("accelerate/checkpoints/checkpoint_1")
    shutil.copytree(folder / "pytorch_model", folder / "pytorch_model_1")
    assert "pytorch_model, pytorch_model_1" in refusal(folder, tmp_path / "out")
