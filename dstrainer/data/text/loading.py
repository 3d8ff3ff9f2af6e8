"""From the sources that the user names to a data set: find the files, and tokenise them unless they are cached."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from dstrainer.data.text import file_types
from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.dataset import TextDataset
from dstrainer.data.text.file_types import file_type
from dstrainer.data.text.files import file_digest, find_files
from dstrainer.data.text.holdout import Holdout, chosen_passages, chosen_rows
from dstrainer.data.text.options import TextSource
from dstrainer.data.text.packing import Packing, RowStats, make_samples
from dstrainer.data.text.records import Record, TokenizedRecord, Tokens
from dstrainer.data.text.row_report import report_rows, why_empty
from dstrainer.data.text.token_cache import CacheEntry, cached_samples
from dstrainer.data.text.tokenize import Encoder, tokenize, tokenizer_digest
from dstrainer.data.text.v1 import reading as reading_v1
from dstrainer.data.text.v1.chat_template import ChatEncoderV1
from dstrainer.errors import UserError
from dstrainer.utils.text import abridged
from dstrainer.version import RUN_VERSION

logger = logging.getLogger(__name__)

_VALIDATION = "--task.val_data"
_CHARS_PER_TOKEN = 4
_MAX_IGNORED_KEYS = 50


@dataclass(frozen=True, kw_only=True)
class TextLoader:
    """Makes the samples of one model. `option` is the flag that messages name."""

    # None for a model that comes without one.
    tokenizer: Any
    vocab_size: int
    seq_len: int
    packing: Packing
    # Says why the model cannot keep packed rows apart, or None if it can. It is slow, and called only if it matters.
    why_not_isolated: Callable[[], str | None]
    stop_ids: Sequence[int] = ()
    encoding: str | None = None
    cache_dir: Path | None = None
    run_version: int = RUN_VERSION
    _training_files: set[Path] = field(default_factory=set)

    def load_training(self, sources: Sequence[TextSource], val_fraction: float | None = None) -> TextDataset:
        holdout = Holdout(val_fraction, is_validation=False) if val_fraction else None
        return self._load(sources, "--task.data", holdout)

    def load_held_out(self, sources: Sequence[TextSource], val_fraction: float) -> TextDataset:
        """The rows of the training sources that `load_training` leaves out."""
        return self._load(sources, "--task.val_fraction", Holdout(val_fraction, is_validation=True))

    def load_validation(self, sources: Sequence[TextSource]) -> TextDataset:
        if any(source.weight for source in sources):
            raise UserError("--task.val_data takes no weights, since validation counts each sample once.")
        return self._load(sources, _VALIDATION, None)

    def _load(self, sources: Sequence[TextSource], option: str, holdout: Holdout | None) -> TextDataset:
        """Sources without weights are read as one. With weights, each is packed on its own."""
        weights = [source.weight for source in sources]
        groups = [[source] for source in sources]
        if not any(weights):
            weights = [None]
            groups = [list(sources)]
        entries = []
        is_held_out = holdout is not None and holdout.is_validation
        for group in groups:
            files = self._files(group, option)
            self._warn_of_leaks(files, option)
            entry = self._entry(files, option, holdout)
            label = abridged([source.path for source in group])
            entries.append(entry)
            # A small source may have no row to spare, as long as another has.
            if len(entry) == 0 and is_held_out and (group is not groups[-1] or any(map(len, entries))):
                logger.warning("%s: %s gives no validation samples, so val_loss leaves it out.", option, label)
                continue
            if len(entry) == 0:
                raise UserError(f"{option}: {label} gives no samples. {why_empty(entry.stats, self.seq_len, holdout)}")
            report_rows(entry.stats, option if len(groups) == 1 else f"{option} {label}", self.seq_len)
        if is_held_out:
            entries = [entry for entry in entries if len(entry)]
            weights = [None] * len(entries)
        has_whole_rows = any(entry.stats.whole_rows for entry in entries)
        if has_whole_rows and (reason := self._isolation_problem):
            logger.warning("%s: rows are not packed, so each is a sample of its own. %s", option, reason)
        return TextDataset(entries, weights)

    def _files(self, sources: Sequence[TextSource], option: str) -> list[Path]:
        if self.run_version == 1:
            return reading_v1.find_files(Path(sources[-1].path).expanduser(), option)
        files: dict[Path, Path] = {}
        for source in sources:
            for file in find_files(source, option, for_validation=option == _VALIDATION):
                if files.setdefault(file.resolve(), file) is not file:
                    logger.warning("%s: %s is named twice, and read once. A weight gives it more.", option, file)
        return list(files.values())

    def _warn_of_leaks(self, files: list[Path], option: str) -> None:
        """Such as a validation file in the folder of the training data."""
        if option != _VALIDATION:
            self._training_files.update(file.resolve() for file in files)
        elif shared := [str(file) for file in files if file.resolve() in self._training_files]:
            logger.warning("%s: the run also trains on %s, so val_loss will flatter it.", option, abridged(shared))

    @cached_property
    def _isolation_problem(self) -> str | None:
        return self.why_not_isolated()

    def _entry(self, files: list[Path], option: str, holdout: Holdout | None) -> CacheEntry:
        digests = [file_digest(file) for file in files]
        packing = self.packing
        is_plain_text = all(file_type(file).is_plain_text for file in files)
        if packing == "auto" and is_plain_text:
            packing = "cut"
        may_join = packing in ("auto", "whole") and self._isolation_problem is None

        def samples(stats: RowStats) -> Iterator[Tokens]:
            records = _noting_ignored_keys(self._records(files, holdout), stats)
            stream = _with_progress(tokenize(records, self._encoder(), self.vocab_size), f"Tokenising {option}")
            yield from make_samples(stream, packing, self.seq_len, stats, may_join=may_join)
            # Otherwise the new content's tokens would be stored under the old content's key.
            for file, digest in zip(files, digests, strict=True):
                if file_digest(file) != digest:
                    raise UserError(f"{option}: {file} changed while it was read. Run again once it is complete.")

        type_of = reading_v1.file_type if self.run_version == 1 else file_type
        tags = [type_of(file).cache_tag for file in files]
        key = [digests, tags, tokenizer_digest(self.tokenizer), self.seq_len, packing != "none", self.vocab_size]
        if self.encoding:
            key.append(self.encoding)
        # Plain text gives the samples that it gave in version 1, so its entries stay in use.
        is_as_in_v1 = self.run_version == 1 or (is_plain_text and packing != "whole" and holdout is None)
        if not is_as_in_v1:
            key.append([self.run_version, packing, may_join, list(self.stop_ids), holdout and astuple(holdout)])
        return cached_samples(self.cache_dir, key, samples)

    def _records(self, files: list[Path], holdout: Holdout | None) -> Iterator[Record]:
        read_records = reading_v1.read_records if self.run_version == 1 else file_types.read_records
        pack = self.packing != "none"
        choices = holdout.choices() if holdout else None
        for file in files:
            records = read_records(file, pack=pack, encoding=self.encoding)
            if choices is None:
                yield from records
            elif pack and file_type(file).is_plain_text:
                yield from chosen_passages(records, choices, _CHARS_PER_TOKEN * self.seq_len)
            else:
                yield from chosen_rows(records, choices)

    def _encoder(self) -> Encoder | None:
        if self.tokenizer is None:
            return None
        if self.run_version == 1:
            return Encoder(self.tokenizer, partial(ChatEncoderV1, self.tokenizer))
        return Encoder(self.tokenizer, partial(ChatEncoder, self.tokenizer, self.stop_ids))


def _noting_ignored_keys(records: Iterable[Record], stats: RowStats) -> Iterator[Record]:
    for record in records:
        for key in record.ignored_keys:
            if key not in stats.ignored_keys and len(stats.ignored_keys) < _MAX_IGNORED_KEYS:
                stats.ignored_keys.append(key)
        yield record


def _with_progress(stream: Iterable[TokenizedRecord], title: str) -> Iterator[TokenizedRecord]:
    # disable=None shows the bar on a terminal only.
    with tqdm(desc=title, unit=" tokens", unit_scale=True, disable=None, leave=False) as bar:
        for record in stream:
            bar.update(sum(len(sequence.ids) for sequence in record.sequences))
            yield record
