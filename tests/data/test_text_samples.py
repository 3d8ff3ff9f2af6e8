"""The tokens and loss mask of text, completion and id rows, packed and not."""

from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from dstrainer.data.text import records
from dstrainer.errors import UserError
from text_loading import column, load, smollm_tokenizer, spacing_tokenizer, trained_runs, write_jsonl


def test_rows_of_different_kinds_keep_their_order(tmp_path):
    tokenizer = smollm_tokenizer()
    rows = [
        {"text": "One", "id": 7, "messages": None},
        {"input_ids": [5, 6]},
        {"prompt": "Two:", "completion": " three"},
        {"text": "Four<|im_end|>"},
    ]
    dataset = load(write_jsonl(tmp_path, *rows), tokenizer)
    one, two, four = (tokenizer.encode(text + "<|im_end|>") for text in ["One", "Two: three", "Four"])
    assert column(dataset) == [one, [5, 6], two, four]
    assert column(dataset, "labels") == [one, [5, 6], [-100, -100, *two[2:]], four]
    assert dataset.token_count == len(one + two + four) + 2
    assert {tensor.dtype for tensor in dataset[0].values()} == {torch.int64}


@pytest.mark.parametrize("make_tokenizer", [smollm_tokenizer, spacing_tokenizer])
@pytest.mark.parametrize(
    ("prompt", "completion"), [("the answer is", " yes"), ("is ", "yes"), ("hel", "lo\n"), ("a\n", "\nb")]
)
def test_a_prompt_has_the_tokens_it_has_at_inference(tmp_path, make_tokenizer, prompt, completion):
    tokenizer = make_tokenizer()
    dataset = load(write_jsonl(tmp_path, {"prompt": prompt, "completion": completion}), tokenizer)
    [ids], [labels], asked = column(dataset), column(dataset, "labels"), tokenizer.encode(prompt)
    assert ids[: len(asked)] == asked
    assert labels == [-100] * len(asked) + ids[len(asked) :]
    assert tokenizer.decode(ids) == tokenizer.decode(asked) + completion + tokenizer.eos_token


def test_bos_and_eos_come_once(tmp_path):
    tokenizer = spacing_tokenizer()
    dataset = load(write_jsonl(tmp_path, {"text": "hello"}, {"text": "<s> hello</s>"}), tokenizer)
    assert column(dataset) == [tokenizer.convert_tokens_to_ids(["<s>", "▁hello", "</s>"])] * 2


def test_a_tokenizer_written_in_python_serves_for_text(tmp_path):
    tokenizer = ByT5Tokenizer()
    dataset = load(write_jsonl(tmp_path, {"text": "hi"}, {"prompt": "a", "completion": "b"}), tokenizer)
    assert [trained_runs(sample, tokenizer) for sample in dataset] == [["hi</s>"], ["b</s>"]]


@pytest.mark.parametrize("make_tokenizer", [smollm_tokenizer, spacing_tokenizer])
def test_a_long_document_has_the_tokens_of_one_call(tmp_path, monkeypatch, make_tokenizer):
    monkeypatch.setattr(records, "PASSAGE_CHARS", 300)
    tokenizer, text = make_tokenizer(), (topics["formatstrings"] + topics["assignment"]).strip()
    expected = [*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id]
    path = tmp_path / "data.txt"
    path.write_text(text + "\n", encoding="utf-8")
    for source in (path, write_jsonl(tmp_path, {"text": text})):
        assert column(load(source, tokenizer, pack=True, seq_len=len(expected))) == [expected]
    assert column(load(source, tokenizer, seq_len=500)) == [expected[:500]]


def test_labels_and_masks_of_id_rows_are_honoured(tmp_path):
    rows = [
        {"input_ids": [0, 1, 2, 3], "labels": [-100, -100, 2, 3]},
        {"input_ids": [9, 0, 1, 9], "attention_mask": [0, 1, 1, 0]},
        {"input_ids": [0, 1, 2], "completion_mask": [False, False, True]},
    ]
    dataset = load(write_jsonl(tmp_path, *rows))
    assert column(dataset) == [[0, 1, 2, 3], [0, 1], [0, 1, 2]]
    assert column(dataset, "labels") == [[-100, -100, 2, 3], [0, 1], [-100, -100, 2]]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=9)), st.integers(2, 7), st.booleans())
def test_samples_match_a_plain_reference(tmp_path_factory, rows, seq_len, pack):
    rows = [[(1, 1), (2, 2)], *([(id_, id_ if trained else -100) for id_, trained in row] for row in rows)]
    stream = [pair for row in rows if any(label != -100 for _, label in row) for pair in row]
    blocks = [stream[start : start + seq_len] for start in range(0, len(stream), seq_len)]
    cut = blocks if pack else [row[:seq_len] for row in rows]
    expected = [sample for sample in cut if any(label != -100 for _, label in sample[1:])]
    lines = [{"input_ids": [id_ for id_, _ in row], "labels": [label for _, label in row]} for row in rows]
    dataset = load(write_jsonl(tmp_path_factory.mktemp("rows"), *lines), seq_len=seq_len, pack=pack)
    assert [list(zip(s["input_ids"].tolist(), s["labels"].tolist(), strict=True)) for s in dataset] == expected


def test_truncated_and_dropped_rows_are_counted_on_a_cache_hit_too(tmp_path, caplog):
    path = write_jsonl(tmp_path, *({"input_ids": [1] * length} for length in (3, 4, 1, 9)), {"text": " "})
    for _ in range(2):
        caplog.clear()
        assert column(load(path, spacing_tokenizer(), seq_len=3)) == [[1, 1, 1]] * 3
        assert "--task.data: truncated 2 of 5 rows to 3 tokens" in caplog.text
        assert "dropped 2 of 5 rows" in caplog.text
    assert len(load(path, spacing_tokenizer(), seq_len=4, pack=True)) == 4
    assert "dropped 1 packed block" in caplog.text


def test_no_samples_is_an_error_that_names_the_cause(tmp_path):
    path = write_jsonl(tmp_path, {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]})
    with pytest.raises(UserError, match=r"gives no samples.*raise seq_len"):
        load(path, seq_len=2)
