"""Turn records into token ids and a loss mask, a batch at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from dstrainer.data.lines import line_error
from dstrainer.data.text.chat_template import ChatRenderer, RenderedChat
from dstrainer.data.text.plain_encoder import PlainEncoder
from dstrainer.data.text.records import Chat, Completion, Passage, Record, RowError, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BATCH_CHARS = 262_144
_BATCH_ROWS = 512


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


def tokenize(
    records: Iterable[Record], tokenizer: "PreTrainedTokenizerBase | None", vocab_size: int
) -> Iterator[Tokens]:
    """Yield the tokens of each record in order. Without a tokenizer, only records of ids can be read."""
    encoder = None if tokenizer is None else _Encoder(tokenizer)
    for batch in _batches(records):
        for record, tokens in zip(batch, _encode_batch(batch, encoder), strict=True):
            outside = tokens.ids[(tokens.ids < 0) | (tokens.ids >= vocab_size)]
            if outside.size:
                problem = f"token id {outside[0]} is outside the model's vocabulary (0 to {vocab_size - 1})."
                raise line_error(record.path, record.line, f"{problem} Use the tokenizer that belongs to the model.")
            yield tokens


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


def _encode_batch(batch: list[Record], encoder: "_Encoder | None") -> list[Tokens]:
    """Encode the records with one call for each kind of content, and keep their order."""
    by_kind = defaultdict(list)
    for record in batch:
        by_kind[type(record.content)].append(record)
    encoded = {kind: iter(_encode_one_kind(records, encoder)) for kind, records in by_kind.items()}
    return [next(encoded[type(record.content)]) for record in batch]


def _encode_one_kind(records: list[Record], encoder: "_Encoder | None") -> list[Tokens]:
    contents: list[Any] = [record.content for record in records]
    if isinstance(contents[0], Tokens):
        return contents
    try:
        if encoder is None:
            raise RowError('this needs a tokenizer, and the model has none. Save one with it, or give "input_ids".')
        return encoder.for_kind(type(contents[0]))(contents)
    except RowError as error:
        if len(records) == 1:
            raise line_error(records[0].path, records[0].line, error) from None
    # One at a time, to learn which row is at fault.
    return [_encode_one_kind([record], encoder)[0] for record in records]


def _tokens(ids: list[int], untrained: int = 0, *, last: bool = True) -> Tokens:
    """Tokens with loss on all but the first `untrained`."""
    return Tokens(np.array(ids, dtype=np.int64), np.arange(len(ids)) >= untrained, last)


class _Encoder:
    """Encodes lists of passages, completions or chats."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._plain = PlainEncoder(tokenizer)

    def for_kind(self, kind: type) -> Callable[[list[Any]], list[Tokens]]:
        encoders: dict[type, Callable[[list[Any]], list[Tokens]]] = {
            Passage: self._passages,
            Completion: self._completions,
            Chat: self._chats,
        }
        return encoders[kind]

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
            result.append(_tokens(ids, last=passage.last))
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

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self._tokenizer)

    def _chats(self, chats: list[Chat]) -> list[Tokens]:
        nothing = RenderedChat("", [], [])
        rendered = [self._renderer.render(chat) if chat.trained_turns else nothing for chat in chats]
        encoded = self._plain.call([chat.text for chat in rendered], return_offsets_mapping=True)
        return list(map(self._chat_tokens, rendered, encoded["input_ids"], encoded["offset_mapping"]))

    def _chat_tokens(self, chat: RenderedChat, ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in chat.turns:
            # Some tokenizers trim spaces from offsets, so a token of spaces has an empty range at its end.
            trained |= (ends > start) & ((starts < end) | (ends == end))
        if not chat.quoted:
            return Tokens(np.array(ids, dtype=np.int64), trained)
        # A special token that a message quotes is spelt out, so that it cannot end the turn or forge another.
        pieces = [[token] for token in ids]
        places = np.searchsorted(ends, chat.quoted, side="right")
        quotes = [chat.text[starts[place] : ends[place]] for place in places]
        for place, spelt in zip(places, self._plain.continuations(quotes, split_special_tokens=True), strict=True):
            pieces[place] = spelt
        flat = np.array(list(chain.from_iterable(pieces)), dtype=np.int64)
        return Tokens(flat, trained.repeat([len(piece) for piece in pieces]))
