"""Which copy of which step is tried when, and where its files come from. None of it needs a process group."""

from pathlib import Path

import pytest

from dstrainer.checkpoint.formats.native.shard_file import FileRecord
from dstrainer.checkpoint.location import join, parse_location
from dstrainer.checkpoint.storage.copies import StoredCopy, find_holders, list_copies
from dstrainer.training.checkpointing.choose_resume import Attempt, choose_attempt


def test_copies_are_listed_newest_first_and_the_disks_before_the_mirror():
    digests = [{2: "a", 4: "b"}, {}, {2: "a", 4: "b"}]
    assert list_copies(digests, mirrored_steps=[6, 4]) == [
        StoredCopy(6),
        StoredCopy(4, leaders=(0, 2)),
        StoredCopy(4),
        StoredCopy(2, leaders=(0, 2)),
    ]


def test_disks_with_different_indexes_hold_different_copies():
    digests = [{4: "new"}, {4: "old"}, {4: "new"}]
    assert list_copies(digests, mirrored_steps=[]) == [StoredCopy(4, leaders=(0, 2)), StoredCopy(4, leaders=(1,))]


def test_every_copy_is_tried_whole_before_any_without_its_frozen_weights():
    copies = [StoredCopy(4, leaders=(0,)), StoredCopy(4), StoredCopy(2, leaders=(0,))]
    tried = []
    while attempt := choose_attempt(copies, tried):
        tried.append(attempt)
    assert tried[:3] == [Attempt(copy, frozen_as_built=False) for copy in copies]
    assert tried[3:] == [Attempt(copy, frozen_as_built=True) for copy in copies]


def test_without_copies_there_is_nothing_to_try():
    assert choose_attempt(list_copies([{}, {}], mirrored_steps=[]), tried=[]) is None


@pytest.mark.parametrize("own_leader", [0, 1])
def test_a_file_is_read_from_the_own_disk_unless_it_is_missing_or_cut_there(own_leader):
    files = dict.fromkeys(["both", "first", "cut on first", "nowhere"], FileRecord(8, "checksum"))
    sizes = {0: {"both": 8, "first": 8, "cut on first": 7}, 1: {"both": 8, "cut on first": 8, "unlisted": 8}}
    assert find_holders(files, sizes, own_leader) == {"both": own_leader, "first": 0, "cut on first": 1}


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        ("s3://bucket/my run", "s3://bucket/my run"),
        ("s3://bucket//run/./", "s3://bucket/run"),
        ("file:///data/run/", "file:///data/run"),
        ("runs/first/", Path("runs/first")),
        ("~/run", Path.home() / "run"),
    ],
)
def test_each_location_has_one_spelling(typed, location):
    assert parse_location(typed) == location
    assert str(join(location, "step-00000002")) == f"{location}/step-00000002"
