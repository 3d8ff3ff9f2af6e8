"""Which files a folder, a glob or a hub name stands for. Nothing is taken or left out in silence."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from dstrainer.data.text.file_types import read_records
from dstrainer.data.text.files import find_files
from dstrainer.data.text.options import TextSource
from dstrainer.errors import UserError

CARD = """---
license: mit
configs:
- config_name: chat
  default: true
  data_files:
  - split: train_sft
    path: data/train_sft-*
  - split: test_sft
    path: data/test_sft-*
- config_name: math
  data_files:
  - split: train
    path: [math/z.parquet, "math/**/a.parquet"]
  - split: dev
    path: math/held.parquet
- config_name: code
  data_dir: code
- config_name: all
  data_files: math/*.parquet
---
# A data set
"""
CARD_FILES = [
    "data/train_sft-00000-of-00002.parquet",
    "data/train_sft-00001-of-00002.parquet",
    "data/test_sft-00000-of-00001.parquet",
    "math/a.parquet",
    "math/z.parquet",
    "math/held.parquet",
    "code/train-00000-of-00001.parquet",
    "code/test-00000-of-00001.parquet",
]


def make_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            pq.write_table(pa.table({"text": [name]}), root / name)
        else:
            (root / name).write_text(name)


def find(path, *, for_validation=False, **source):
    return find_files(TextSource(path=str(path), **source), "--task.data", for_validation=for_validation)


def texts(files):
    return [record.content.text for file in files for record in read_records(file, pack=False)]


# The files that are trained on, those that are passed over, and those of the latter that are validation data.
FOLDERS = [
    ("train.jsonl", "test.jsonl val.jsonl", "val.jsonl"),
    ("train/a.txt train/b.txt", "dev/a.txt test/a.txt", "dev/a.txt"),
    ("wiki.train.txt", "wiki.test.txt wiki.valid.txt", "wiki.valid.txt"),
    ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz", "c4-validation.00000-of-00008.json.gz"),
    ("a_train.jsonl b_train.csv", "my_test.jsonl", ""),
    ("train_data/a.jsonl", "test_data/a.jsonl", ""),
    ("train/train.jsonl", "train/test.jsonl", ""),
    ("data.jsonl", "data_test.jsonl", ""),
    ("data/train-00000-of-00001.parquet", "LICENSE.txt data/test-00000-of-00001.parquet notes.txt", ""),
    ("train_sft-00000-of-00001.parquet", "test_sft-00000-of-00001.parquet", ""),
    ("a.parquet", "a.jsonl notes.txt", None),
    ("a.txt license_plates.txt", "LICENSE-MIT.txt ReadMe.txt requirements.txt", None),
    ("contest.txt latest.jsonl strain.txt", "", None),
]


@pytest.mark.parametrize(("taken", "passed_over", "validation"), FOLDERS, ids=[case[0] for case in FOLDERS])
def test_a_folder_gives_its_split_and_names_the_rest(tmp_path, caplog, taken, passed_over, validation):
    make_files(tmp_path, [*taken.split(), *passed_over.split(), "README.md", "dataset_info.json"])
    with caplog.at_level(logging.INFO):
        assert find(tmp_path) == [tmp_path / name for name in taken.split()]
    assert all(name in caplog.messages[-1] for name in taken.split())
    said = "\n".join(message for message in caplog.messages if "passed over" in message)
    assert all(name in said for name in passed_over.split())
    assert bool(said) == bool(passed_over)
    if validation == "":
        with pytest.raises(UserError, match=r"no split named validation.*:\w+, or use --task\.val_fraction"):
            find(tmp_path, for_validation=True)
    else:
        assert find(tmp_path, for_validation=True) == [tmp_path / name for name in (validation or taken).split()]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["a.txt", "dev_diary.txt", "my test notes.txt"], "may mean another split: dev_diary.txt, my test notes.txt"),
        (["math.jsonl", "unit_test_writing.jsonl"], "may mean another split: unit_test_writing.jsonl"),
        (["boat.txt", "train.txt"], "and also boat.txt"),
        (["csv/a.csv", "json/a.jsonl"], "If they are the same data"),
        (["train-00001-of-00003.parquet"], "took 1 of the 3 files train-*"),
    ],
)
def test_doubtful_files_are_taken_with_a_warning(tmp_path, caplog, names, said):
    make_files(tmp_path, names)
    assert find(tmp_path) == [tmp_path / name for name in names]
    assert said in caplog.text


@pytest.mark.parametrize(
    ("names", "source", "problem"),
    [
        ("train.csv train.jsonl", "", "train.csv, train.jsonl, which look like the same data"),
        ("a.jsonl a.jsonl.gz", "/*", "the same data in two formats"),
        ("test.jsonl", "", "no split named train. It has: test"),
        ("train_a-00000-of-00001.parquet train_b-00000-of-00001.parquet", "", "It has: train_a, train_b"),
        ("train.jsonl test.jsonl", ":tset", "no split named tset"),
        ("a.jsonl", ":train", "has no splits"),
        ("a.jsonl", "/a.jsonl:train", "is one file"),
        ("a.jsonl", ":en:train", "no subset or folder named en"),
        ("a.jsonl", "/*.csv", "matches nothing"),
        ("LICENSE.txt load.py", "", "no data file.*script is never run"),
        ("state.json dataset_info.json", "", "state.json is not as save_to_disk writes it"),
    ],
)
def test_what_cannot_be_chosen_is_refused(tmp_path, names, source, problem):
    make_files(tmp_path, names.split())
    with pytest.raises(UserError, match=problem):
        find(f"{tmp_path}{source}")


@pytest.mark.parametrize(
    ("source", "taken"),
    [
        ("en:test", "en/test.jsonl"),
        ("en:val", "en/valid.jsonl"),
        ("en:extra", "en/extra-00000-of-00001.jsonl"),
        (".:de:train", "de/train.jsonl"),
        ("??", "de/train.jsonl en/train.jsonl"),
        ("*/t*.jsonl", "de/train.jsonl en/test.jsonl en/train.jsonl"),
        ("**/*.jsonl:test", "en/test.jsonl"),
        ("de/**", "de/train.jsonl"),
        ("odd [1]:x", "odd [1]:x/a.txt"),
    ],
)
def test_globs_and_short_forms(tmp_path, monkeypatch, source, taken):
    names = ["train.jsonl", "test.jsonl", "valid.jsonl", "extra-00000-of-00001.jsonl"]
    make_files(tmp_path, [*(f"en/{name}" for name in names), "de/train.jsonl", "de/LICENSE.txt", "odd [1]:x/a.txt"])
    (tmp_path / "de" / "loop").symlink_to(tmp_path / "de")
    monkeypatch.chdir(tmp_path)
    assert " ".join(map(str, find(source))) == taken


def test_two_links_to_a_file_give_it_once(tmp_path, caplog):
    make_files(tmp_path, ["a.txt"])
    (tmp_path / "b.txt").symlink_to(tmp_path / "a.txt")
    assert find(tmp_path) == [tmp_path / "a.txt"]
    assert "links to files already taken: b.txt" in caplog.text


def test_a_saved_data_set_is_what_load_from_disk_gives(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [f"{name} {n}" for n in range(4)]}) for name in ["train", "b"]}
    datasets.DatasetDict(splits).save_to_disk(tmp_path, num_shards={"train": 2, "b": 1})
    state = json.loads((tmp_path / "train" / "state.json").read_text())
    state["_data_files"].reverse()
    (tmp_path / "train" / "state.json").write_text(json.dumps(state))
    saved = datasets.load_from_disk(tmp_path)
    saved["train"].map(lambda row: {"text": "mapped"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert texts(find(tmp_path)) == texts(find(tmp_path / "train")) == list(saved["train"]["text"])
    assert texts(find(tmp_path, split="b")) == list(saved["b"]["text"])
    next(tmp_path.glob("train/data-*")).unlink()
    with pytest.raises(UserError, match=r"Cannot read .*data-0000"):
        texts(find(tmp_path))


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "published"
    make_files(folder, [*CARD_FILES, "LICENSE.txt", ".gitattributes"])
    (folder / "README.md").write_text(CARD)
    return folder


def test_a_card_gives_the_files_that_datasets_takes(published, tmp_path):
    for subset in [None, "math", "code", "all"]:
        builder = datasets.load_dataset_builder(str(published), subset, cache_dir=tmp_path / "cache")
        for split, files in builder.config.data_files.items():
            assert find(published, subset=subset, split=str(split)) == list(map(Path, files))
    assert texts(find(published)) == CARD_FILES[:2]
    assert texts(find(published, subset="math", for_validation=True)) == ["math/held.parquet"]


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("  default: true\n", "", "no subset named default. It has: chat, math, code, all. Name one"),
        ("data/train_sft-*", "gone/*", r"lacks gone/\*"),
        ("data/train_sft-*", "../*.txt", "inside the data set"),
        ("data/train_sft-*", "[", "Mend it"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(published, old, new, problem):
    (published / "README.md").write_text(CARD.replace(old, new))
    with pytest.raises(UserError, match=problem):
        find(published)


class Hub(BaseHTTPRequestHandler):
    """Serves the server's folder as the data set org/set."""

    COMMIT = "1" * 40

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        folder = self.server.folder
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        name = path.partition(f"/org/set/resolve/{self.COMMIT}/")[2]
        body = files.get(name)
        if path.startswith("/api/datasets/org/set/tree/"):
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "0" * 40} for name, data in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/datasets/org/set"):
            body = json.dumps({"id": "org/set", "sha": self.COMMIT}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = published
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        yield tmp_path / "hub"
        server.shutdown()


def test_a_hub_name_downloads_one_split_and_then_works_offline(hub, monkeypatch):
    assert texts(find("org/set")) == CARD_FILES[:2]
    assert len(list(hub.rglob("*.parquet"))) == 2
    assert texts(find("org/set@main:math:train")) == ["math/z.parquet", "math/a.parquet"]
    assert texts(find("org/set", subset="code", split="test")) == [CARD_FILES[-1]]
    with pytest.raises(UserError, match="org/typo does not exist here, and cannot be fetched"):
        find("org/typo")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert texts(find("org/set")) == CARD_FILES[:2]
    find("org/set")[1].unlink()
    with pytest.raises(UserError, match="cannot be fetched"):
        find("org/set")


def test_a_hub_data_set_without_a_card(hub, published):
    (published / "README.md").unlink()
    (published / "set.py").write_text("raise SystemExit")
    assert texts(find("org/set:code:train")) == [CARD_FILES[-2]]
    assert texts(find("org/set:test_sft")) == [CARD_FILES[2]]
    assert not list(hub.rglob("*.py"))


@pytest.mark.parametrize("name", ["published/typo", "data/train.jsonl", "typo", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(UserError, match=r"does not exist\. Give a file"):
        find(name)
