"""Text for causal language models: .txt and JSONL files as a data set of cached, memory-mapped samples."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import Dataset
from tqdm import tqdm

from dstrainer.data.text.file_types import file_type, read_records
from dstrainer.data.text.files import file_digest, find_files
from dstrainer.data.text.packing import RowStats, packed_samples, unpacked_samples
from dstrainer.data.text.records import IGNORED_LABEL, Record, Tokens
from dstrainer.data.text.token_cache import CacheEntry, cached_samples
from dstrainer.data.text.tokenize import tokenize, tokenizer_digest
from dstrainer.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class TextDataset(Dataset[dict[str, torch.Tensor]]):
    """Samples of `input_ids` and unshifted `labels`. A pickled copy holds only the name of the cache entry."""

    def __init__(self, entry: CacheEntry) -> None:
        self._entry = entry

    @property
    def fingerprint(self) -> str:
        """A digest of the samples' tokens, loss mask and order, and of nothing else."""
        return self._entry.digest

    @property
    def token_count(self) -> int:
        """The tokens of all samples, with or without loss."""
        return self._entry.token_count

    @property
    def longest(self) -> int:
        """The tokens of the longest sample."""
        return self._entry.longest

    def __len__(self) -> int:
        return len(self._entry)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        sample = self._entry.sample(index)
        labels = np.where(sample.trained, sample.ids, IGNORED_LABEL)
        return {"input_ids": torch.from_numpy(sample.ids), "labels": torch.from_numpy(labels)}


def load_text(
    path: Path,
    *,
    option: str,
    load_tokenizer: Callable[[], "PreTrainedTokenizerBase | None"],
    seq_len: int,
    pack: bool,
    vocab_size: int,
    cache_dir: Path | None = None,
    encoding: str | None = None,
) -> TextDataset:
    """The samples of a file or folder, tokenised on first use. `option` is the flag that messages name."""
    if seq_len < 2:
        raise UserError(f"seq_len is {seq_len}. Set it to 2 or more: one token to read and one to predict.")
    files = find_files(path, option)
    digests = [file_digest(file) for file in files]
    tokenizer = load_tokenizer()

    def records() -> Iterator[Record]:
        for file in files:
            yield from read_records(file, pack=pack, encoding=encoding)

    def samples(stats: RowStats) -> Iterator[Tokens]:
        stream = _with_progress(tokenize(records(), tokenizer, vocab_size), f"Tokenising {path.name}")
        make_samples = packed_samples if pack else unpacked_samples
        yield from make_samples(stream, seq_len, stats)
        # Otherwise the new content's tokens would be stored under the old content's key.
        for file, digest in zip(files, digests, strict=True):
            if file_digest(file) != digest:
                raise UserError(f"{option}: {file} changed while it was read. Run again once it is complete.")

    type_tags = [file_type(file).cache_tag for file in files]
    key = [digests, type_tags, tokenizer_digest(tokenizer), seq_len, pack, vocab_size]
    if encoding:
        key.append(encoding)
    entry = cached_samples(cache_dir, key, samples)
    if len(entry) == 0:
        raise UserError(f"{option}: {path} gives no samples. {_why_empty(entry.stats, seq_len)}")
    _warn_of_dropped_data(entry.stats, option, seq_len)
    return TextDataset(entry)


def _with_progress(stream: Iterable[Tokens], title: str) -> Iterator[Tokens]:
    # disable=None shows the bar on a terminal only.
    with tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        for tokens in stream:
            bar.update(len(tokens.ids))
            yield tokens


def _why_empty(stats: RowStats, seq_len: int) -> str:
    if stats.rows == 0:
        return "It is empty or blank: add data."
    if stats.truncated_rows:
        return f"No row has a token to learn within its first {seq_len}: raise seq_len."
    return "No row has a token to learn. A sample needs two tokens or more, and a chat needs an assistant turn."


def _warn_of_dropped_data(stats: RowStats, option: str, seq_len: int) -> None:
    if stats.truncated_rows:
        message = "%s: truncated %d of %d rows to %d tokens. Raise seq_len or turn packing on to keep their ends."
        logger.warning(message, option, stats.truncated_rows, stats.rows, seq_len)
    if stats.dropped_rows:
        logger.warning("%s: dropped %d of %d rows that have no token to learn.", option, stats.dropped_rows, stats.rows)
    if stats.dropped_blocks:
        logger.warning("%s: dropped %d packed block(s) that have no token to learn.", option, stats.dropped_blocks)
