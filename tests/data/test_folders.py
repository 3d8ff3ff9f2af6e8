"""The walk of a data set's folder, as text and video data sets each ask for it."""

import os

import pytest

from dstrainer.data.folders import list_files
from dstrainer.data.text.files import find_files
from dstrainer.data.text.options import TextSource
from dstrainer.data.video.manifest import read_rows
from dstrainer.errors import UserError


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def text_names(root):
    return [str(file.relative_to(root)) for file in find_files(TextSource(path=str(root)), "--task.data")]


def clip_names(root):
    return [row.name for row in read_rows(root)]


def test_files_come_in_the_order_of_their_paths(tmp_path):
    names = ["a/z", "a-b", "a.txt", "b/c/d", "b/e", "c"]
    make_files(tmp_path, *reversed(names), ".hidden", ".git/x")
    assert list_files(tmp_path) == [tmp_path / name for name in names]


def test_a_second_link_to_a_folder_repeats_neither_text_nor_clips(tmp_path):
    make_files(tmp_path, "a/x.jsonl", "a/x.mp4")
    (tmp_path / "b").symlink_to(tmp_path / "a")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert text_names(tmp_path) == ["a/x.jsonl"]
    assert clip_names(tmp_path) == ["a/x.mp4"]


def test_the_folder_that_macos_adds_to_an_archive_holds_no_clips(tmp_path):
    make_files(tmp_path, "x.mp4", "__MACOSX/x.mp4")
    assert clip_names(tmp_path) == ["x.mp4"]


def test_an_unreadable_folder_stops_text_and_is_passed_over_for_clips(tmp_path, monkeypatch):
    make_files(tmp_path, "x.jsonl", "x.mp4", "closed/y.jsonl", "closed/y.mp4")
    scandir = os.scandir

    def refusing_scandir(folder):
        if str(folder).endswith("closed"):
            raise PermissionError(13, "Permission denied", folder)
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing_scandir)
    with pytest.raises(UserError, match=r"cannot read .*closed: Permission denied"):
        text_names(tmp_path)
    assert clip_names(tmp_path) == ["x.mp4"]
