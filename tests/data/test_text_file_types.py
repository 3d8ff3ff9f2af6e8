"""Every file type gives the same records, as the libraries that publish data write it, and damage is reported."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dstrainer.data import compression, json_rows
from dstrainer.data.text.file_types import read_records
from dstrainer.data.text.files import find_files
from dstrainer.data.text.options import TextSource
from dstrainer.data.text.records import Completion
from dstrainer.errors import UserError
from text_loading import write_jsonl

ASKS = {"role": "user", "content": ' Café, "NA";\t007\n\nnull '}
ANSWERS = {"role": "assistant", "content": "猫"}
COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def tool_chat(name, arguments):
    properties = {key: {"type": "string"} for key in arguments}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [ASKS, {"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}],
    }


ROWS = [
    tool_chat("weather", {"city": "Oslo"}),
    tool_chat("add", {"a": 1, "b": [2]}) | {"chat_template_kwargs": {"effort": "high"}},
    {"messages": [ASKS, ANSWERS | {"train": False}, ASKS, ANSWERS], "chat_template_kwargs": {"thinking": False}},
    {"messages": [ASKS, ANSWERS], "system": "S"},
    {"text": "NA"},
    {"prompt": "007", "completion": ""},
    {"prompt": "1.50", "completion": " true"},
]
COLUMNS = list(dict.fromkeys(key for row in ROWS for key in row))


def contents(path):
    files = find_files(TextSource(path=str(path)), "--task.data")
    return [record.content for file in files for record in read_records(file, pack=False)]


def as_table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


def write_csv(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, delimiter=delimiter)
        writer.writeheader()
        for row in rows:
            writer.writerow({key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()})


def write_arrow(path, table, new_writer=pa.ipc.new_stream):
    with new_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)


def test_every_form_of_a_data_set_gives_the_same_records(tmp_path):
    expected = contents(write_jsonl(tmp_path, *ROWS))
    assert len(expected) == len(ROWS)
    forms = tmp_path / "forms"
    forms.mkdir()
    table = as_table(ROWS)
    assert table.to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]["a"] is None

    pq.write_table(table, forms / "structs.parquet", row_group_size=3)
    write_arrow(forms / "stream.arrow", table)
    write_arrow(forms / "file.arrow", table, pa.ipc.new_file)
    datasets.Dataset(table).save_to_disk(forms / "saved", num_shards=3)
    datasets.Dataset(table).to_json(forms / "padded.jsonl")
    # Here `datasets` keeps objects of differing keys in Arrow's JSON type.
    mixed = datasets.Dataset.from_json(str(tmp_path / "data.jsonl"), cache_dir=tmp_path / "cache")
    assert "Json" in str(mixed.features)
    mixed.to_parquet(forms / "json_type.parquet")
    mixed.save_to_disk(forms / "saved_json_type")
    (forms / "array.json").write_text(json.dumps(ROWS, indent=2))
    write_csv(forms / "commas.csv", ROWS)
    write_csv(forms / "semicolons.csv", ROWS, ";")
    write_csv(forms / "tabs.tsv", ROWS, "\t")
    for suffix, compress in COMPRESS.items():
        for name in ["padded.jsonl", "array.json", "commas.csv"]:
            data = (forms / name).read_bytes()
            # In two frames, as parallel compressors write.
            (forms / f"{name}{suffix}").write_bytes(compress(data[:100]) + compress(data[100:]))

    for form in sorted(forms.iterdir()):
        assert contents(form) == expected, form.name


def test_compressed_plain_text_in_utf16(tmp_path):
    (tmp_path / "a.TXT.GZ").write_bytes(gzip.compress("one\r\ntwo\r\n".encode("utf-16")))
    assert [passage.text for passage in contents(tmp_path / "a.TXT.GZ")] == ["one", "two"]


@pytest.mark.parametrize("name", [*(f"a.txt{suffix}" for suffix in COMPRESS), "a.parquet", "a.arrow"])
@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: b"version https://git-lfs" * 9])
def test_a_damaged_file_is_never_read_in_part(tmp_path, name, damage):
    path = tmp_path / name
    table = pa.table({"text": [str(number**9) for number in range(200)]})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        write_arrow(path, table)
    else:
        path.write_bytes(COMPRESS[path.suffix]("\n".join(table["text"].to_pylist()).encode()))
    assert len(contents(path)) == 200
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        contents(path)


@pytest.mark.parametrize(
    ("last", "problem"),
    [
        ({"prompt": "Q"}, "a row needs"),
        ({"text": "a", "image": {"bytes": b"PNG"}}, 'the row has "image"'),
        ({"messages": [ASKS | {"sent": datetime.date(2025, 1, 1)}]}, "the chat holds a value that is not JSON"),
        ({"prompt": "Q", "completion": b"A"}, '"completion" must be a string'),
    ],
)
def test_a_bad_row_of_a_table_is_named(tmp_path, last, problem):
    pq.write_table(as_table([{"text": "a", "blob": b"\xff"}] * 700 + [last]), tmp_path / "a.parquet", 500)
    with pytest.raises(UserError, match=f"a.parquet, row 701: {problem}"):
        contents(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "text",
    [
        'prompt,completion\r\n"a,\r\nb", c\r\n',
        'Export of May\n\nPrompt;Completion;\n;;\n"a,\nb"; c;\nPrompt;Completion;\n',
        'prompt, completion\n"a,\nb", " c"\n',
        ',prompt,completion\n0,"a,\nb", c',
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode("utf-8-sig"))
    assert contents(tmp_path / "a.csv") == [Completion("a,\nb", " c")]


def test_cells_of_json_and_long_cells(tmp_path):
    rows = [{"prompt": [ASKS], "completion": [ANSWERS]}, {"prompt": "[1]", "completion": "a" * 200_000}]
    write_csv(tmp_path / "a.csv", rows)
    assert contents(tmp_path / "a.csv") == contents(write_jsonl(tmp_path, *rows))
    (tmp_path / "ids.csv").write_text('input_ids,labels\n"[1, 2]","[-100, 2]"\n')
    assert contents(tmp_path / "ids.csv")[0].trained.tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('prompt,completion\n"a\na",b\nc,"d\ne,f\n', "line 4: unexpected end of data"),
        ('prompt,completion\na,"b\nc,"d"\n', "line 2: ',' expected"),
        ("text\nhello, world\n", "line 2: 2 cell.* under 1 column"),
        ("prompt,completion\na,b\nc", "line 3: 1 cell.* under 2 column"),
        ("text,Text\na,b\n", "line 1: the column text stands twice"),
        ("prompt,completion\na,b\ncompletion,prompt\nb,a\n", "line 3: a second header"),
        ("body\na\ntext\nb\n", "no header"),
        ("question,answer\na,b\n", "no header"),
        ("id,body\n1,a\n2,text\n3,b\n", "no header"),
        ("prompt,completion\n[{'role': 'user'}],[{'role': 'assistant'}]\n", "line 2: .*json.dumps"),
    ],
)
def test_a_bad_table_is_named_by_line(tmp_path, text, problem):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UserError, match=f"a.csv.*{problem}"):
        contents(tmp_path / "a.csv")


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_the_same_wherever_its_window_ends(tmp_path, monkeypatch, indent):
    rows = [{"text": 'é\\"' * number, "n": -1.5e10, "yes": True} for number in range(12)]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
    lines = [2 + 5 * number if indent else 1 for number in range(12)]
    for size in range(1, 40):
        monkeypatch.setattr(json_rows, "BLOCK_CHARS", size)
        assert list(json_rows.read_json_values(path)) == list(zip(lines, rows, strict=True))


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_a_large_file_is_read_in_bounded_memory(tmp_path, name):
    path = tmp_path / name
    rows = [{"text": f"{number:08}" * 1000} for number in range(2000)]
    if name == "a.json":
        path.write_text(json.dumps(rows))
    elif name == "a.csv":
        write_csv(path, rows)
    else:
        pq.write_table(as_table(rows), path, compression="none", write_batch_size=16)
    arrow_before = pa.total_allocated_bytes()
    arrow_peak = count = 0
    tracemalloc.start()
    for _ in read_records(path, pack=False):
        arrow_peak = max(arrow_peak, pa.total_allocated_bytes() - arrow_before)
        count += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(rows)
    assert peak + arrow_peak < path.stat().st_size / 2


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.zst"])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, name):
    monkeypatch.setattr(compression, "find_spec", lambda name: None)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=f"{name} needs the `data` extra"):
        contents(tmp_path / name)


def test_a_simple_folder_imports_no_library_of_the_extra(tmp_path):
    write_jsonl(tmp_path, {"text": "a"}, name="train.jsonl")
    script = f"""
import sys
from dstrainer.data.text import files, file_types, options
(file,) = files.find_files(options.TextSource(path={str(tmp_path)!r}), "--task.data")
print(len(list(file_types.read_records(file, pack=True))), {{"pyarrow", "datasets", "pandas"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "1 set()\n"
