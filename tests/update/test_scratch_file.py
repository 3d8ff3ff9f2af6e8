"""Arrays on disk hold what tensors would, and the file is scratch."""

import errno
import fcntl
import os
import resource
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrainer import UserError
from dstrainer.tensors.values import InMemory
from dstrainer.update.options import UpdateOptions
from dstrainer.update.scratch_file import PAGE, OnDisk, ScratchFile
from dstrainer.update.state_store import StateStore
from dstrainer.update.streaming import Span, stream
from dstrainer.update.windows import cut, grouped

arrays = st.tuples(
    st.sampled_from([torch.int8, torch.int16, torch.float32]), st.integers(0, 9000), st.integers(1, 30_000)
)


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(arrays, min_size=1, max_size=4), st.floats(0, 1))
def test_streamed_and_ranged_writes_land_where_a_tensors_would(tmp_path_factory, shapes, share):
    file = ScratchFile(tmp_path_factory.mktemp("scratch"))
    stored = [file.zeros(*shape) for shape in shapes]
    file.reserve()
    spans = []
    expected = []
    for array, (dtype, offset, length) in zip(stored, shapes, strict=True):
        values = (torch.arange(length) % 101).to(dtype)
        start = int(share * (length - 1))
        array.write(start, values[start:])
        values[:start] = 0
        expected.append(values + 1)
        spans += [Span(array, *bounds, is_written=True) for bounds in cut(offset, length, PAGE)]
    for window in stream(grouped(spans, lambda span: span.stop - span.start, PAGE)):
        for tensor in window:
            tensor += 1
    for array, values in zip(stored, expected, strict=True):
        assert torch.equal(array.read(0, array.length), values)
    file.close()


@pytest.mark.parametrize("has_direct_io", [True, False])
def test_the_page_cache_keeps_nothing(tmp_path, monkeypatch, has_direct_io):
    def refuse(*arguments):
        raise OSError(errno.EINVAL, "no direct I/O")

    if not has_direct_io:
        monkeypatch.setattr(fcntl, "fcntl", refuse)
    file = ScratchFile(tmp_path)
    array = file.zeros(torch.float32, 0, 1 << 22)
    file.reserve()
    array.write(0, torch.ones(array.length))
    assert array.read(0, array.length).sum() == array.length
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", f"/proc/{os.getpid()}/fd/{file._file.fileno()}"]
    cached = int(subprocess.run(command, capture_output=True, check=True, timeout=30).stdout)
    file.close()
    assert cached == 0


def test_space_is_taken_at_the_start_and_runs_that_share_a_folder_do_not_meet(tmp_path):
    files = [ScratchFile(tmp_path) for _ in range(2)]
    first, second = (file.zeros(torch.int16, 0, 1 << 20) for file in files)
    for file in files:
        file.reserve()
        assert os.fstat(file._file.fileno()).st_blocks * 512 >= first.nbytes
    first.write(0, torch.ones(5, dtype=torch.int16))
    assert not second.read(0, 5).any()
    assert not list(tmp_path.iterdir())
    for file in files:
        file.close()


def test_a_drive_without_room_is_refused_with_the_size(tmp_path):
    file = ScratchFile(tmp_path)
    file.zeros(torch.float32, 0, 1 << 28)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot reserve 1\.00 GiB .* --host_state_budget"):
            file.reserve()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_only_what_exceeds_the_budget_goes_to_the_disk(tmp_path):
    store = StateStore(UpdateOptions(offloaded=True, spill_dir=tmp_path, host_budget=1000))
    places = [type(store.zeros(torch.int16, 0, length)) for length in (300, 300, 200, 1)]
    store.close()
    assert places == [InMemory, OnDisk, InMemory, OnDisk]
