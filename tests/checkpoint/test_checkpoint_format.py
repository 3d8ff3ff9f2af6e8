"""Stored checkpoints of every format version, and the arithmetic of pieces."""

import shutil
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from cases import RunLog, assert_same_bits, train_here
from dstrainer.checkpoint.formats.native import index
from dstrainer.checkpoint.formats.native.shard_file import CHUNK, ShardReader, write_shard
from dstrainer.checkpoint.locate import open_source
from dstrainer.checkpoint.ranged_file import LocalFile
from dstrainer.errors import DamagedCheckpointError
from dstrainer.optim.moments import Moments
from format_fixture import OPTIONS, VARIANTS, read_everything
from probes import probe

STORED = Path(__file__).parents[1] / "fixtures" / "checkpoints"
QUICK = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("version", range(1, index.VERSION + 1))
def test_a_stored_checkpoint_opens_whole_and_resumes(tmp_path, version, variant):
    folder = STORED / f"version-{version}" / variant
    expected = load_file(folder / "expected.safetensors")
    later_losses = expected.pop("later losses").tolist()
    source = open_source(folder)
    source.verify()
    assert_same_bits(read_everything(source), expected)
    shutil.copytree(folder / "checkpoints", tmp_path / "checkpoints")
    train_here(OPTIONS | VARIANTS[variant] | {"output_dir": tmp_path, "callbacks": [probe("Counter")]})
    assert RunLog(tmp_path).column("loss") == pytest.approx(later_losses, rel=1e-3)
    assert RunLog(tmp_path).column("counted_by_1") == [3, 4, 5]
    assert "was None" not in RunLog(tmp_path).text


@QUICK
@given(st.lists(st.integers(1, 4), min_size=1, max_size=9), st.integers(0, 3), st.data())
def test_overlaps_find_each_elements_rank(lengths, first_rank, data):
    offsets = list(accumulate(lengths, initial=0))
    pieces = [(offsets[number], length, first_rank + number) for number, length in enumerate(lengths)]
    owners = [(rank, offset) for offset, length, rank in pieces for _ in range(length)]
    start = data.draw(st.integers(0, len(owners) - 1))
    stop = data.draw(st.integers(start + 1, len(owners)))
    found = index.overlaps(index.to_runs("key", reversed(pieces), len(owners)), start, stop)
    assert [(rank, offset) for rank, offset, first, end in found for _ in range(first, end)] == owners[start:stop]


def test_runs_do_not_grow_with_the_ranks_and_must_cover_the_tensor():
    pieces = [(7 * rank, 7 if rank < 1023 else 2, rank) for rank in range(1024)]
    assert index.to_runs("key", pieces, 7 * 1023 + 2) == [(0, 1023, 7), (1023, 1, 2)]
    for broken in (pieces[1:], pieces[:-1], pieces + pieces[:1]):
        with pytest.raises(RuntimeError, match="key"):
            index.to_runs("key", broken, 7 * 1023 + 2)


def test_a_range_is_read_and_checked_without_the_rest_of_its_file(tmp_path):
    per_chunk = CHUNK // 4
    large, path = torch.randn(3 * per_chunk + 5), tmp_path / "shard.safetensors"
    tensors = {"bytes": torch.arange(3, dtype=torch.int8), "large": large, "empty": torch.empty(0)}
    record = write_shard(path, tensors)
    assert_same_bits({name: tensor for name, tensor in load_file(path).items() if name != "checksums"}, tensors)
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)
    reader = ShardReader(LocalFile(path), record)
    assert_same_bits(reader.read("large", per_chunk - 3, 2 * per_chunk), large[per_chunk - 3 : 2 * per_chunk])
    with pytest.raises(DamagedCheckpointError, match="the bytes of large"):
        reader.read("large", 2 * per_chunk, 2 * per_chunk + 1)


@QUICK
@given(
    st.sampled_from(["fp32", "host8", "bnb8"]),
    st.sampled_from(["fp32", "host8", "bnb8"]),
    st.integers(0, 600),
    st.lists(st.integers(1, 400), min_size=1, max_size=4),
)
def test_moments_survive_any_cut_and_encoding(stored, live, offset, lengths):
    generator = torch.Generator().manual_seed(offset)
    second = (torch.rand(sum(lengths), generator=generator) + 0.1) * 1e-6
    first = 0.3 * torch.randn(sum(lengths), generator=generator) * second.sqrt()
    offsets = accumulate(lengths, initial=offset)
    pieces = [
        Moments.encode(stored, *piece)
        for piece in zip(offsets, first.split(lengths), second.split(lengths), strict=False)
    ]
    moments = Moments.zeros(live, offset, sum(lengths), torch.device("cpu"))
    moments.fill(pieces)
    for decoded, original in zip(moments.decode(), (first, second), strict=True):
        assert (decoded - original).abs().max() <= 0.1 * original.abs().max()
