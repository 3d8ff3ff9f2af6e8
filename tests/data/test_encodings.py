"""Text that is not Unicode is never read in silence."""

import json

import pytest

from cases import RunLog, train_here
from dstrainer import UserError
from dstrainer.data.text.file_types import read_records
from dstrainer.data.video.manifest import read_rows
from dstrainer.tasks import CausalLM, VideoFlow
from videos import as_run, wan_options

CAT = "一只猫在沙发上"


def table(path, caption, encoding, clip="a.mp4"):
    path.write_bytes(f"video,prompt\r\n{clip},{caption}\r\n".encode(encoding))
    return path


@pytest.mark.parametrize(
    ("caption", "saved_as", "stated", "warning"),
    [
        ("café “au lait”", "cp1252", None, "m.csv is not Unicode, and is read as cp1252"),
        ("café", "cp1252", "cp1252", None),
        (CAT, "gbk", "gbk", None),
        ("ソファの猫", "shift_jis", "Shift_JIS", None),
        *((CAT, name, None, None) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        # One data set may hold both.
        (CAT, "utf-8", "gbk", None),
    ],
)
def test_manifests_and_captions(tmp_path, caplog, caption, saved_as, stated, warning):
    assert [row.prompt for row in read_rows(table(tmp_path / "m.csv", caption, saved_as), encoding=stated)] == [caption]
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
    (tmp_path / "a.mp4").touch()
    (tmp_path / "a.txt").write_bytes(f"{caption}\r\n".encode(saved_as if "be" not in saved_as else "utf-16"))
    assert [row.prompt for row in read_rows(tmp_path, encoding=stated)] == [caption]
    if stated:
        row = json.dumps({"video": "a.mp4", "prompt": caption}, ensure_ascii=False)
        (tmp_path / "m.jsonl").write_bytes(row.encode(saved_as))
        assert [row.prompt for row in read_rows(tmp_path / "m.jsonl", encoding=stated)] == [caption]


def test_a_file_that_is_not_in_the_encoding_taken_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"m\.csv is neither Unicode nor cp1252.*--task\.encoding"):
        read_rows(table(tmp_path / "m.csv", "猫、", "shift_jis"))
    with pytest.raises(UserError, match=r"m\.csv is neither Unicode nor gbk"):
        read_rows(table(tmp_path / "m.csv", "café", "cp1252"), encoding="gbk")


@pytest.mark.parametrize("stated", [None, "gbk"])
def test_a_run_says_what_it_took_and_trains_on_what_was_stated(demo, tmp_path, stated):
    data = table(tmp_path / "gbk.csv", CAT, "gbk", demo / "clips" / "val-0.mp4")
    options = wan_options(demo, data=str(data), val_data=None, text_length=8, preview=1, encoding=stated)
    train_here(as_run("VideoFlow", options, max_steps=1, output_dir=tmp_path / "run"))
    shown = next(tmp_path.glob("run/samples/preview/*.txt")).read_text()
    assert (CAT in shown) == bool(stated)
    assert ("gbk.csv is not Unicode, and is read as cp1252" in RunLog(tmp_path / "run").text) == (not stated)


@pytest.mark.parametrize(("name", "text"), [("a.txt", CAT), ("a.jsonl", f'{{"text": "{CAT}"}}')])
def test_a_language_models_data(tmp_path, name, text):
    (path := tmp_path / name).write_bytes(text.encode("gbk"))
    with pytest.raises(UserError, match=rf"{name}, line 1: it has bytes that are not valid UTF-8.*--task\.encoding"):
        list(read_records(path, pack=True))
    assert [record.content.text for record in read_records(path, pack=True, encoding="gbk")] == [CAT]


def test_the_stated_encoding_reaches_the_token_cache(language_job, tmp_path):
    (data := tmp_path / "a.jsonl").write_bytes('{"input_ids": [1, 2, 3], "note": "café"}'.encode("cp1252"))
    assert len(CausalLM(str(language_job["task.model"]), str(data), encoding="cp1252").train_data()) == 1
    with pytest.raises(UserError, match="not valid UTF-8"):
        CausalLM(str(language_job["task.model"]), str(data)).train_data()


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
@pytest.mark.parametrize("task", [CausalLM, VideoFlow])
def test_an_unknown_encoding_is_refused(task, name):
    with pytest.raises(UserError, match=r"--task\.encoding .* is not an encoding"):
        task(model="m", data="d", encoding=name)
