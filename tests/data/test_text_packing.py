"""Whole rows in blocks, held-out rows, several sources, and tokenising in workers."""

import os
import random
from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrainer.data.loader import BatchMaker
from dstrainer.data.text import packing, tokenize
from dstrainer.data.text.options import TextSource
from dstrainer.errors import TrainingError, UserError
from text_loading import column, load, loader, smollm_tokenizer, spacing_tokenizer, write_jsonl


def rows_in(dataset):
    """The ids and the labels after the first, of each row of each sample, as the model will tell them apart."""
    rows = []
    for sample in dataset:
        ids, labels = sample["input_ids"].tolist(), sample["labels"].tolist()
        positions = sample["position_ids"].tolist() if "position_ids" in sample else list(range(len(ids)))
        starts = [place for place, position in enumerate(positions) if position == 0]
        for start, stop in pairwise([*starts, len(ids)]):
            assert positions[start:stop] == list(range(stop - start))
            assert start == 0 or labels[start] == -100
            rows.append((ids[start:stop], labels[start + 1 : stop]))
    return rows


def short_chats(count):
    rng = random.Random(0)

    def words(most):
        return " ".join(rng.choices(["red", "green", "why", "because", "seven"], k=rng.randint(1, most)))

    chats = [
        [{"role": "user", "content": words(40)}, {"role": "assistant", "content": words(200)}] for _ in range(count)
    ]
    return [{"messages": messages} for messages in chats]


def sources(*paths):
    return [TextSource(path=str(path)) for path in paths]


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=9), max_size=30), st.integers(3, 12))
def test_whole_packing_holds_the_rows_of_no_packing(tmp_path_factory, rows, seq_len):
    # Each has a prompt of two tokens.
    rows = [[(1, False), (2, False), *row] for row in [[(3, True)], *rows]]
    lines = [{"input_ids": [id_ for id_, _ in row], "loss_mask": [trained for _, trained in row]} for row in rows]
    path = write_jsonl(tmp_path_factory.mktemp("rows"), *lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_WINDOW_ROWS", 7)
        packed = load(path, seq_len=seq_len, packing="whole")
    assert packed.longest <= seq_len
    assert sorted(rows_in(packed)) == sorted(rows_in(load(path, seq_len=seq_len)))


def test_short_chats_fill_their_blocks(tmp_path):
    dataset = load(write_jsonl(tmp_path, *short_chats(999)), smollm_tokenizer(), seq_len=1024, packing="auto")
    assert len(rows_in(dataset)) == 999
    assert dataset.token_count >= 0.95 * 1024 * len(dataset)


def test_auto_cuts_plain_text_and_keeps_other_rows_whole(tmp_path):
    tokenizer = spacing_tokenizer()
    texts = [{"text": "hello world"}] * 3
    others = [{"prompt": "yes", "completion": " no"}] * 3
    expected = rows_in(load(write_jsonl(tmp_path, *texts), tokenizer, seq_len=9, packing="cut"))
    expected += rows_in(load(write_jsonl(tmp_path, *others), tokenizer, seq_len=9))
    mixed = write_jsonl(tmp_path, *(row for pair in zip(texts, others, strict=True) for row in pair))
    assert sorted(rows_in(load(mixed, tokenizer, seq_len=9, packing="auto"))) == sorted(expected)


def test_whole_packing_loses_no_part_of_a_long_document(tmp_path):
    path = write_jsonl(tmp_path, {"input_ids": list(range(11))}, {"input_ids": [20, 21]})
    dataset = load(path, seq_len=4, packing="whole")
    assert sorted(ids for ids, _ in rows_in(dataset)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10], [20, 21]]
    assert dataset.entries[0].stats.cut_rows == 1


def test_a_model_that_cannot_isolate_rows_gets_one_in_each_sample(tmp_path, caplog):
    path = write_jsonl(tmp_path, {"input_ids": [1, 2]}, {"input_ids": [3, 4]})
    assert column(load(path, packing="auto")) == [[1, 2, 3, 4]]
    for _ in range(2):
        caplog.clear()
        assert column(load(path, packing="auto", why_not_isolated=lambda: "It recurs.")) == [[1, 2], [3, 4]]
        assert "rows are not packed, so each is a sample of its own. It recurs." in caplog.text


@pytest.mark.parametrize(("count", "fraction"), [(10, 0.1), (1000, 0.03), (100, 0.3), (100, 0.5), (100, 0.75)])
def test_held_out_rows_are_that_share_and_are_not_trained_on(tmp_path, count, fraction):
    rows = [[number, number] for number in range(count)]
    given = sources(write_jsonl(tmp_path, *({"input_ids": row} for row in rows)))
    training = column(loader(tmp_path).load_training(given, fraction))
    validation = column(loader(tmp_path).load_held_out(given, fraction))
    assert len(validation) == round(count * fraction)
    assert sorted(training + validation) == rows
    if count > 10:
        assert {number % 2 for number, _ in validation} == {0, 1}


@pytest.mark.parametrize("mode", ["auto", "whole"])
def test_a_share_of_one_long_document_is_held_out(tmp_path, mode):
    tokenizer = smollm_tokenizer()
    words = [f"w{number}" for number in range(3000)]
    (tmp_path / "book.txt").write_text(" ".join(words))
    text = loader(tmp_path, tokenizer, packing=mode, seq_len=64)
    sides = [side(sources(tmp_path / "book.txt"), 0.1) for side in (text.load_training, text.load_held_out)]
    training, validation = ([token for ids in column(side) for token in ids] for side in sides)
    decoded = [tokenizer.decode(ids, skip_special_tokens=True).split() for ids in (training, validation)]
    assert sorted(decoded[0] + decoded[1]) == sorted(words)
    assert len(decoded[1]) == pytest.approx(300, rel=0.2)


def test_too_few_rows_to_hold_any_out(tmp_path):
    with pytest.raises(UserError, match=r"too few rows for --task\.val_fraction 0\.001"):
        loader(tmp_path).load_held_out(sources(write_jsonl(tmp_path, {"input_ids": [1, 2]})), 0.001)


def test_sources_without_weights_are_one_data_set(tmp_path, caplog):
    rows = [{"input_ids": [number] * 3} for number in range(5)]
    first, second = write_jsonl(tmp_path, *rows[:2], name="a.jsonl"), write_jsonl(tmp_path, *rows[2:], name="b.jsonl")
    joined = loader(tmp_path, pack=True, seq_len=4).load_training(sources(first, second, first))
    assert joined.fingerprint == load(write_jsonl(tmp_path, *rows), pack=True, seq_len=4).fingerprint
    assert "a.jsonl is named twice, and read once" in caplog.text


def test_weights_set_each_sources_share_of_an_epoch(tmp_path):
    small = write_jsonl(tmp_path, *[{"input_ids": [1, 1]}] * 5, name="small.jsonl")
    large = write_jsonl(tmp_path, *[{"input_ids": [2, 2]}] * 35, name="large.jsonl")
    weighted = [TextSource(path=str(small), weight=3), TextSource(path=str(large), weight=1)]
    dataset = loader(tmp_path).load_training(weighted)
    indices, _ = BatchMaker(None, dataset, 0, training=True).order.take(0, [], 40)
    assert Counter(int(dataset[index]["input_ids"][0]) for index in indices) == {1: 30, 2: 10}
    with pytest.raises(UserError, match="val_data takes no weights"):
        loader(tmp_path).load_validation(weighted)


def test_a_validation_file_that_is_trained_on_is_named(tmp_path, caplog):
    seen, unseen = (write_jsonl(tmp_path, {"input_ids": [1, 2]}, name=name) for name in ("a.jsonl", "b.jsonl"))
    text = loader(tmp_path)
    text.load_training(sources(seen))
    text.load_validation(sources(seen, unseen))
    assert f"the run also trains on {seen}, so" in caplog.text


def test_ignored_keys_are_named_once_on_a_cache_hit_too(tmp_path, caplog):
    path = write_jsonl(tmp_path, *({"input_ids": [1, 2], "id": number, "source": "x"} for number in range(3)))
    for _ in range(2):
        caplog.clear()
        load(path)
        assert caplog.text.count("not used: id, source.") == 1


@pytest.fixture
def in_workers(monkeypatch):
    monkeypatch.setattr(tokenize, "_BATCH_ROWS", 3)
    monkeypatch.setattr(tokenize, "usable_cpus", lambda: 3)


def test_workers_give_the_samples_of_one_process(tmp_path, request):
    path = write_jsonl(tmp_path, *short_chats(40), *({"text": f"Row {number}"} for number in range(20)))
    alone = load(path, smollm_tokenizer(), packing="auto", cache_dir=tmp_path / "alone")
    request.getfixturevalue("in_workers")
    assert load(path, smollm_tokenizer(), packing="auto").fingerprint == alone.fingerprint


def test_a_worker_names_the_bad_row(tmp_path, in_workers):
    path = write_jsonl(tmp_path, *[{"text": "yes"}] * 20, {"input_ids": [1, 10**6]})
    with pytest.raises(UserError, match="line 21: token id 1000000"):
        load(path, spacing_tokenizer())


def test_a_killed_worker_is_reported_and_nothing_is_cached(tmp_path, in_workers, monkeypatch):
    parent = os.getpid()
    monkeypatch.setattr(tokenize, "_check_ids", lambda *_: os.getpid() == parent or os._exit(9))
    with pytest.raises(TrainingError, match="was killed"):
        load(write_jsonl(tmp_path, *[{"text": "yes"}] * 20), spacing_tokenizer())
    assert not list((tmp_path / ".cache" / "tokens").iterdir())
