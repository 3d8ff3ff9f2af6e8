"""Turn records into token ids and a loss mask, a batch at a time."""

import json
import multiprocessing
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures.process import BrokenProcessPool
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import xxhash

from dstrainer.data.lines import line_error
from dstrainer.data.text.plain_encoder import PlainEncoder
from dstrainer.data.text.records import Chat, Completion, Passage, Record, RowError, TokenizedRecord, Tokens
from dstrainer.distributed.cpu_affinity import usable_cpus
from dstrainer.errors import TrainingError
from dstrainer.utils.process_map import process_map

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_CHARS = 262_144
_BATCH_ROWS = 512
_BATCHES_WITHOUT_WORKERS = 2


def tokenizer_digest(tokenizer: "PreTrainedTokenizerBase | None") -> str | None:
    """A digest of all that decides a tokenizer's output, and not of its name or folder."""
    if tokenizer is None:
        return None
    if getattr(tokenizer, "is_fast", False):
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        # These two only remember the latest call.
        rules |= {"truncation": None, "padding": None}
    else:
        settings = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool | int)}
        rules = [sorted(tokenizer.get_vocab().items()), sorted(getattr(tokenizer, "bpe_ranks", {}).items()), settings]
    splits_special = getattr(tokenizer, "split_special_tokens", False)
    parts = [type(tokenizer).__name__, rules, tokenizer.chat_template, tokenizer.special_tokens_map, splits_special]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def tokenize(records: Iterable[Record], encoder: "Encoder | None", vocab_size: int) -> Iterator[TokenizedRecord]:
    """Yield the tokens of each record in order. Without an encoder, only records of ids can be read."""
    encode = partial(_encode_batch, encoder=encoder, vocab_size=vocab_size)
    batches = _batches(records)
    # Little data is done before workers would have started.
    for batch in islice(batches, _BATCHES_WITHOUT_WORKERS):
        yield from encode(batch)
    workers = usable_cpus()
    if encoder is None or workers == 1 or multiprocessing.current_process().daemon:
        yield from chain.from_iterable(map(encode, batches))
        return
    try:
        for encoded in process_map(partial(_on_one_thread, encode), batches, workers):
            yield from encoded
    except BrokenProcessPool:
        raise TrainingError(
            "A process that tokenised the data was killed. Run again, with more memory if it ran out."
        ) from None


def _on_one_thread(encode: Callable[[list[Record]], Any], batch: list[Record]) -> Any:
    """For a worker. The tokenizer's own threads do not survive a fork, and every core has a worker anyway."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return encode(batch)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if size >= _BATCH_CHARS or len(batch) == _BATCH_ROWS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _encode_batch(batch: list[Record], encoder: "Encoder | None", vocab_size: int) -> list[TokenizedRecord]:
    """Encode the records with one call for each kind of content, and keep their order."""
    by_kind = defaultdict(list)
    for record in batch:
        by_kind[type(record.content)].append(record)
    encoded = {kind: iter(_encode_one_kind(records, encoder)) for kind, records in by_kind.items()}
    results = []
    for record in batch:
        content = record.content
        sequences = next(encoded[type(content)])
        for sequence in sequences:
            _check_ids(sequence.ids, vocab_size, record)
        if isinstance(content, Passage):
            results.append(TokenizedRecord(sequences, Passage, content.first, content.last))
        else:
            results.append(TokenizedRecord(sequences, type(content)))
    return results


def _check_ids(ids: np.ndarray, vocab_size: int, record: Record) -> None:
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if outside.size:
        problem = f"token id {outside[0]} is outside the model's vocabulary (0 to {vocab_size - 1})."
        raise line_error(record.path, record.line, f"{problem} Use the tokenizer that belongs to the model.")


def _encode_one_kind(records: list[Record], encoder: "Encoder | None") -> list[list[Tokens]]:
    contents: list[Any] = [record.content for record in records]
    if isinstance(contents[0], Tokens):
        return [[tokens] for tokens in contents]
    try:
        if encoder is None:
            raise RowError('this needs a tokenizer, and the model has none. Save one with it, or give "input_ids".')
        return encoder.encode(contents)
    except RowError as error:
        if len(records) == 1:
            raise line_error(records[0].path, records[0].line, error) from None
    # One at a time, to learn which row is at fault.
    return [_encode_one_kind([record], encoder)[0] for record in records]


def _tokens(ids: list[int], untrained: int = 0) -> Tokens:
    """Tokens with loss on all but the first `untrained`."""
    return Tokens(np.array(ids, dtype=np.int64), np.arange(len(ids)) >= untrained)


class EncodesChats(Protocol):
    def encode(self, chats: list[Chat]) -> list[list[Tokens]]: ...


class Encoder:
    """Encodes passages, completions and chats. The chat encoder is made on first use: a base model has no template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", make_chat_encoder: Callable[[], EncodesChats]) -> None:
        self._tokenizer = tokenizer
        self._plain = PlainEncoder(tokenizer)
        self._chat_encoder = cache(make_chat_encoder)

    def encode(self, contents: list[Any]) -> list[list[Tokens]]:
        """The sequences of each of the contents, which are all of one kind."""
        if isinstance(contents[0], Chat):
            return self._chat_encoder().encode(contents)
        encode = self._passages if isinstance(contents[0], Passage) else self._completions
        return [[tokens] for tokens in encode(contents)]

    @cached_property
    def _bos_ids(self) -> list[int]:
        """What the tokenizer puts before a text: a BOS token, or nothing."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        if 0 not in encoded["special_tokens_mask"]:
            raise RowError("the model's tokenizer has an empty vocabulary. Save the model's own tokenizer with it.")
        return encoded["input_ids"][: encoded["special_tokens_mask"].index(0)]

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._bos_ids)] == self._bos_ids else self._bos_ids + ids

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos = self._tokenizer.eos_token_id
        if eos is None:
            raise RowError("the model's tokenizer has no EOS token. Set eos_token in its tokenizer_config.json.")
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def _passages(self, passages: list[Passage]) -> list[Tokens]:
        firsts = iter(self._plain.ids([passage.text for passage in passages if passage.first]))
        others = iter(self._plain.continuations([passage.text for passage in passages if not passage.first]))
        result = []
        for passage in passages:
            ids = self._with_bos(next(firsts)) if passage.first else next(others)
            is_blank = passage.first and passage.last and not passage.text.strip()
            if is_blank:
                ids = []
            elif passage.last:
                ids = self._with_eos(ids)
            result.append(_tokens(ids))
        return result

    def _completions(self, rows: list[Completion]) -> list[Tokens]:
        # The prompt is tokenised alone, as at inference, so that no token spans the boundary.
        prompts = self._plain.ids([row.prompt for row in rows])
        prompts = [self._with_bos(ids) for ids in prompts]
        completions = self._plain.continuations([row.completion for row in rows])
        return [
            _tokens(prompt + self._with_eos(completion), untrained=len(prompt))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
