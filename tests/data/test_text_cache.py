"""The token cache is shared, keyed by content, and never serves stale or damaged tokens."""

import copy
import multiprocessing
import pickle
import resource
import time

import pytest

from dstrainer.data.text import loading, token_cache
from dstrainer.errors import UserError
from text_loading import column, load, spacing_tokenizer, write_jsonl

IDS = [[row, row + 1, row + 2] for row in range(500)]


@pytest.fixture
def path(tmp_path):
    return write_jsonl(tmp_path, *({"input_ids": ids} for ids in IDS))


@pytest.fixture
def before_tokenising(monkeypatch):
    def install(action):
        tokenize = loading.tokenize
        monkeypatch.setattr(loading, "tokenize", lambda *arguments: (action(), tokenize(*arguments))[1])

    return install


def entries(folder):
    return sorted(file for file in (folder / ".cache" / "tokens").iterdir())


def flipped(data, position):
    altered = bytearray(data)
    altered[position] ^= 1
    return altered


def test_a_moved_file_and_a_used_copy_of_the_tokenizer_hit_the_cache(tmp_path, before_tokenising):
    path = write_jsonl(tmp_path, {"text": "hello world"})
    first = load(path, spacing_tokenizer())
    before_tokenising(lambda: pytest.fail("tokenised again"))
    used = copy.deepcopy(spacing_tokenizer())
    used("hello", truncation=True, max_length=2)
    assert load(path.rename(tmp_path / "moved.jsonl"), used).fingerprint == first.fingerprint


def test_whatever_changes_the_samples_changes_the_fingerprint(tmp_path):
    tokenizer = spacing_tokenizer()
    more_words, other_eos = copy.deepcopy(tokenizer), copy.deepcopy(tokenizer)
    more_words.add_tokens(["wor"])
    other_eos.eos_token = "<unk>"
    rows = [{"text": "hello world"}, {"input_ids": [1, 2, 3]}]
    path = write_jsonl(tmp_path, *rows)
    datasets = [load(path, each) for each in (tokenizer, more_words, other_eos)]
    datasets += [load(path, tokenizer, seq_len=3), load(path, tokenizer, pack=True)]
    assert load(path, tokenizer, seq_len=99).fingerprint == datasets[0].fingerprint
    for changed in (rows[::-1], [rows[0], rows[1] | {"labels": [1, -100, 3]}]):
        datasets.append(load(write_jsonl(tmp_path, *changed), tokenizer))
    assert len({dataset.fingerprint for dataset in datasets}) == len(datasets)


def test_a_hit_does_not_hide_a_smaller_vocabulary(path):
    load(path)
    with pytest.raises(UserError, match="line 99: token id 100 is outside"):
        load(path, vocab_size=100)
    assert len(entries(path.parent)) == 1


def test_a_pickled_data_set_reopens_the_file(path):
    pickled = pickle.dumps(load(path))
    assert len(pickled) < 1000
    assert column(pickle.loads(pickled)) == IDS
    entries(path.parent)[0].unlink()
    with pytest.raises(UserError, match="removed or changed during the run"):
        pickle.loads(pickled)


def test_a_cut_or_damaged_entry_is_rebuilt(path, caplog):
    load(path)
    [entry] = entries(path.parent)
    sound = entry.read_bytes()
    cuts = [sound[:size] for size in (0, 5, len(sound) // 2, -1)] + [sound[4:], sound + b"x"]
    for damaged in cuts + [flipped(sound, position) for position in (0, 7000, -30, -16, -9, -1)]:
        caplog.clear()
        entry.write_bytes(damaged)
        entry.with_name(f".{entry.name}.killed.partial").touch()
        assert column(load(path)) == IDS
        assert "is being rebuilt" in caplog.text
        assert entries(path.parent) == [entry]


def test_a_big_entry_is_checked_as_it_is_read(path, monkeypatch):
    monkeypatch.setattr(token_cache, "VERIFY_WHOLE_BYTES", 100)
    load(path)
    [entry] = entries(path.parent)
    entry.write_bytes(flipped(entry.read_bytes(), 0))
    dataset = load(path)
    assert dataset[-1]["input_ids"].tolist() == IDS[-1]
    with pytest.raises(UserError, match="damaged"):
        dataset[0]
    assert column(load(path)) == IDS


def test_of_several_processes_only_one_tokenises(path, before_tokenising):
    context = multiprocessing.get_context("fork")
    builds, results = context.Value("i", 0), context.Queue()

    def count_slowly():
        with builds.get_lock():
            builds.value += 1
        time.sleep(0.5)

    before_tokenising(count_slowly)
    ranks = [context.Process(target=lambda: results.put(column(load(path))), daemon=True) for _ in range(3)]
    for rank in ranks:
        rank.start()
    assert [results.get(timeout=60) for _ in ranks] == [IDS] * 3
    assert builds.value == 1


def test_a_file_that_changes_while_it_is_read_is_not_cached(path, before_tokenising):
    before_tokenising(lambda: write_jsonl(path.parent, {"input_ids": [7, 7]}))
    with pytest.raises(UserError, match="changed while it was read"):
        load(path)
    assert entries(path.parent) == []


def test_a_failed_write_is_a_clear_error_and_leaves_nothing(path):
    with pytest.raises(UserError, match=r"Cannot write the token cache .*DSTRAINER_CACHE"):
        load(path, cache_dir=path / "below-a-file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Cannot write the token cache .*File too large"):
            load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert entries(path.parent) == []


def test_the_cache_folder_follows_the_environment(path, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("DSTRAINER_CACHE", raising=False)
    for variable, below in [("HOME", ".cache/dstrainer"), ("XDG_CACHE_HOME", "dstrainer"), ("DSTRAINER_CACHE", "")]:
        monkeypatch.setenv(variable, str(tmp_path / variable))
        load(path, cache_dir=None)
        assert len(list((tmp_path / variable / below).glob("tokens/*.tokens"))) == 1
