"""Files as people save them give the clean file's samples, and bad ones are named by file and line."""

import json
import tracemalloc

import pytest

from dstrainer.data import json_rows, lines
from dstrainer.data.text.file_types import read_records
from dstrainer.data.text.records import PASSAGE_CHARS
from dstrainer.errors import UserError
from text_loading import column, load, spacing_tokenizer, write_jsonl

LINES = ["  hello world", "the answer", "is yes"]
ROWS = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines around": lambda text: f"\n \t\n{text}\n  \n".encode(),
    "joined with cat": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["data.txt", "data.jsonl"])
def test_how_a_file_is_saved_changes_nothing(tmp_path, name, pack):
    text = "".join((line if name == "data.txt" else json.dumps({"text": line})) + "\n" for line in LINES)
    path = tmp_path / name
    path.write_text(text)
    clean = load(path, spacing_tokenizer(), pack=pack)
    for way, save in SAVED_AS.items():
        path.write_bytes(save(text))
        copy = load(path, spacing_tokenizer(), pack=pack)
        assert (column(copy), copy.fingerprint) == (column(clean), clean.fingerprint), way


def test_blank_lines_are_paragraph_breaks_only_inside_a_packed_document(tmp_path):
    tokenizer, path = spacing_tokenizer(), tmp_path / "data.txt"
    path.write_text("hello\n\nworld\n")
    assert tokenizer.decode(column(load(path, tokenizer, pack=True))) == ["<s> hello\n\nworld</s>"]
    assert tokenizer.decode(column(load(path, tokenizer))) == ["<s> hello</s>", "<s> world</s>"]


def test_unicode_line_separators_do_not_split_a_row(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text('{"text": "a\u2028b\x85c\td"}\n', encoding="utf-8")
    assert [record.content.text for record in read_records(path, pack=False)] == ["a\u2028b\x85c\td"]


@pytest.mark.parametrize("text", ["\n\n".join(map(json.dumps, ROWS)), json.dumps(ROWS), json.dumps(ROWS, indent=2)])
def test_a_json_file_holds_lines_or_an_array(tmp_path, text):
    path = tmp_path / "data.json"
    path.write_text(text)
    assert column(load(path)) == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"input_ids": [1, 2]},\n\n{"text":\n 5}\n]', 'line 4: "text" must be a string'),
        ('[\n{"input_ids":\n [1, oops]}]', "line 3: not valid JSON"),
        ('[\n{"input_ids": [1, 2]}', "line 2: neither ',' nor ']'"),
        ('[{"input_ids": [1, 2]}]\n[{"input_ids": [1, 2]}]', "line 1: more follows the array"),
        ("[\n" + '{"input_ids": [1, 2]},\n' * 9, "line 11: not valid JSON"),
        ('[\n{"text": "' + "a" * 200_000 + '"}]', "line 2: .* a row of more than 100 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_array_is_named_by_line(tmp_path, monkeypatch, text, message):
    monkeypatch.setattr(json_rows, "MAX_LINE_CHARS", 100)
    path = tmp_path / "data.json"
    path.write_text(text)
    with pytest.raises(UserError, match=message):
        load(path)


BAD_LINES = [
    (b'{"text": "cut', "not valid JSON"),
    (b'{"text": "a"} {"text": "b"}', "more follows the row"),
    (b'"just a string"', "must be a JSON object"),
    (b'{"body": "a"}', 'has values for ["body"]'),
    (b'{"prompt": "a"}', 'has values for ["prompt"]'),
    (b'{"text": "a", "input_ids": [1, 2]}', "ambiguous"),
    (b'{"text": "a", "prompt": "b"}', "ambiguous"),
    (b'{"text": "a", "text": "b"}', "'text' occurs twice"),
    (b'{"text": ["a"]}', "must be a string"),
    (b'{"text": "caf\xe9"}', "not valid UTF-8"),
    (b'{"text": "a\0"}', "zero byte"),
    (rb'{"text": "\ud83d"}', r"lone surrogate '\ud83d'"),
    (rb'{"messages": [{"role": "user", "content": "\udc00"}]}', "lone surrogate"),
    (b'{"text": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "deeper than 64"),
    (b"[" * 100_000, "deeper than 64"),
    (b'{"messages": [{"speaker": "gpt", "content": "a"}]}', '"role" null'),
    (b'{"messages": [{"role": "Assistant", "content": "a"}]}', '"role" "Assistant"'),
    (b'{"messages": [{"role": "user", "content": [{"type": "file"}]}]}', "list of text parts"),
    (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', '"weight" 0.5'),
    (b'{"messages": [], "tools": "{}"}', '"tools" must be a list'),
    (b'{"input_ids": [1, 2.5]}', "has 2.5. It must be a flat list of whole numbers"),
    (b'{"input_ids": [1, true]}', "whole numbers"),
    (b'{"input_ids": [1, 49152]}', "token id 49152 is outside"),
    (b'{"input_ids": [1, -1]}', "token id -1 is outside"),
    (b'{"input_ids": [1, 99999999999999999999]}', "outside any vocabulary"),
    (b'{"input_ids": [1, 2], "labels": [2, -100]}', "Do not shift"),
    (b'{"input_ids": [1, 2], "labels": [1]}', '"labels" has 1 values'),
    (b'{"input_ids": [1, 2, 3], "attention_mask": [1, 0, 1]}', "between two 1s"),
    (b'{"input_ids": [1, 2], "attention_mask": [1, 2]}', "only 0 and 1"),
    (b'{"text": "a"}', "needs a tokenizer"),
]


@pytest.mark.parametrize(("line", "problem"), BAD_LINES, ids=[problem for _, problem in BAD_LINES])
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line, problem):
    path = tmp_path / "data.jsonl"
    path.write_bytes(b'{"input_ids": [1, 2]}\r\n\r\n' + line + b'\r\n{"input_ids": [1, 2]}\r\n')
    with pytest.raises(UserError) as raised:
        load(path)
    assert str(raised.value).startswith(f"{path}, line 3: ")
    assert problem in str(raised.value)


def test_bad_utf16_is_named_by_line_far_into_a_file(tmp_path):
    path = tmp_path / "data.txt"
    path.write_bytes(("hello\n" * 5000 + "\udc00\n").encode("utf-16", errors="surrogatepass"))
    with pytest.raises(UserError, match="line 5001: it has bytes that are not valid UTF-16"):
        list(read_records(path, pack=True))


def test_the_line_limit_holds_for_rows_but_not_for_a_packed_document(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 10)
    path = tmp_path / "data.txt"
    path.write_text("a" * 10 + "\n" + "b" * 11 + "\n")
    with pytest.raises(UserError, match="line 2: it is longer than 10 characters"):
        load(path, spacing_tokenizer())
    assert len(load(path, spacing_tokenizer(), pack=True)) == 1


@pytest.mark.parametrize("unit", ["some words " * 9 + "\n", "x" * 100], ids=["lines", "one word"])
def test_a_large_document_is_read_in_bounded_memory(tmp_path, unit):
    path = tmp_path / "data.txt"
    text = unit * 40_000
    path.write_text(text)
    tracemalloc.start()
    sizes = [len(record.content.text) for record in read_records(path, pack=True)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == len(text.rstrip())
    assert max(sizes) <= PASSAGE_CHARS
    assert peak < len(text) / 4


def test_a_folder_is_read_in_name_order_and_says_what_it_passes_over(tmp_path, caplog):
    folder = tmp_path / "set"
    for number, name in enumerate(["z.JSONL", "a/b.jsonl", "b.ndjson", ".hidden.jsonl", ".git/c.jsonl", "notes.md"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder, {"input_ids": [number, number]}, name=name)
    (folder / "a" / "loop").symlink_to(folder)
    assert column(load(folder)) == [[1, 1], [2, 2], [0, 0]]
    assert "passed over 1 file(s)" in caplog.text
    assert "notes.md" in caplog.text
    (folder / "gone.jsonl").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"Cannot read .*gone\.jsonl"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("absent.txt", "does not exist"), ("a.xlsx", "Convert"), ("folder", "no data file"), ("blank.txt", "no samples")],
)
def test_a_path_without_data_names_the_option(tmp_path, name, problem):
    (tmp_path / "folder").mkdir()
    (tmp_path / "a.xlsx").write_text("text\nhello\n")
    (tmp_path / "blank.txt").write_text("\n \n")
    with pytest.raises(UserError, match=f"--task.data: .*{name}.*{problem}"):
        load(tmp_path / name, pack=True)
