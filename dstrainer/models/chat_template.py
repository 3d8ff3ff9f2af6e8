"""Give a tokenizer the chat template of a file or of another model, with the tokens that it needs."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AddedToken, AutoTokenizer, GenerationConfig
from transformers.utils import has_file

from dstrainer.checkpoint.formats.hf_files import read_object
from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.records import RowError
from dstrainer.errors import UserError
from dstrainer.models.pretrained_files import Component
from dstrainer.utils.text import abridged
from dstrainer.utils.text_encoding import read_config_text

logger = logging.getLogger(__name__)

_OPTION = "--task.chat_template"
_ANSWER = "Because of zebras"
_EXCHANGE = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": _ANSWER}]
# Such as <|im_start|>, <start_of_turn> and [INST].
_TOKEN_SHAPE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# With bars, which no template's prose or code has. DeepSeek's are full-width, and Gemma 4's stand on one side.
_BARRED_TOKEN = re.compile('<[|\uff5c][\\w\u2581"]+[|\uff5c]?>|<\\w+[|]>')


@dataclass
class _Template:
    # Jinja, or several templates by name.
    source: str | dict[str, str]
    # The added tokens of its own tokenizer, if it has one.
    tokens: list[Any] | None = None
    bos: str | None = None
    stop_tokens: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Adoption:
    """What the model has to follow."""

    new_tokens: list[str]
    stop_ids: list[int]


def adopt_template(tokenizer: Any, name: str) -> Adoption:
    """Change the tokenizer in place. Its EOS becomes the template's end-of-turn token, so that generation stops."""
    if tokenizer is None:
        raise UserError(f"{_OPTION} needs a tokenizer, and the model has none. Save one with it.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's method raises for an unknown user)
    template = _from_file(path) if path.is_file() else _from_model(Component(name, _OPTION))
    tokenizer.chat_template = template.source
    sources = template.source.values() if isinstance(template.source, dict) else [template.source]
    jinja = "\n".join(sources)
    known = set(tokenizer.get_vocab())

    if template.bos and "bos_token" in jinja and not tokenizer.bos_token:
        tokenizer.add_special_tokens({"bos_token": template.bos})
    if template.stop_tokens:
        tokenizer.add_special_tokens({"eos_token": template.stop_tokens[0]})
    rendered = _render(tokenizer, name)
    needed = _tokens_by_shape(jinja, rendered)
    if template.tokens is not None:
        needed = [token for token in template.tokens if token.content in jinja + rendered]
    needed += [AddedToken(token, special=True, normalized=False) for token in template.stop_tokens]
    added = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in needed if token.content.strip() and token.content not in added])

    stop_ids = tokenizer.convert_tokens_to_ids(template.stop_tokens)
    try:
        taught = ChatEncoder(tokenizer, stop_ids).template_stop_ids()
    except RowError as error:
        raise UserError(f"{_OPTION} {name}: {error}") from None
    if taught and not template.stop_tokens and "eos_token" not in jinja:
        tokenizer.eos_token_id = taught[0]
    new_tokens = [token for token in tokenizer.get_added_vocab() if token not in known]
    if new_tokens:
        logger.info("%s adds these tokens to the vocabulary: %s.", _OPTION, abridged(new_tokens))
    return Adoption(new_tokens, list(dict.fromkeys(taught + stop_ids)))


def _from_file(path: Path) -> _Template:
    label = f"{_OPTION} {path}"
    if path.suffix.lower() != ".json":
        return _Template(read_config_text(path, label))
    source = read_object(path).get("chat_template")
    if not isinstance(source, str):
        raise UserError(f'{label} has no "chat_template" string. Give a Jinja file, or the folder of a tokenizer.')
    return _Template(source)


def _from_model(component: Component) -> _Template:
    is_file_name = component.repository.lower().endswith((".jinja", ".j2", ".json", ".txt"))
    # Such as chatml or llama3, by which other trainers name templates of their own.
    is_bare_name = "/" not in component.repository and not Path(component.repository).exists()
    if is_file_name or is_bare_name:
        raise UserError(
            f"{component} does not exist. Give a Jinja file, a model's folder, or its name on the hub, such as "
            "Qwen/Qwen3-0.6B."
        )
    location = str(component.local_folder() or component.repository)
    stop_ids: Any = []
    with component.loading("tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        if has_file(location, "generation_config.json"):
            stop_ids = GenerationConfig.from_pretrained(location).eos_token_id or []
    if not tokenizer.chat_template:
        raise UserError(f"{component} has no chat template. Give a chat model, or a Jinja file.")
    stop_ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
    stop_tokens = [tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(stop_ids)]
    tokens = list(tokenizer.added_tokens_decoder.values())
    return _Template(tokenizer.chat_template, tokens, tokenizer.bos_token, list(filter(None, stop_tokens)))


def _render(tokenizer: Any, name: str) -> str:
    """A question with its generation prompt, and then a whole exchange."""
    try:
        prompt = tokenizer.apply_chat_template(_EXCHANGE[:1], tokenize=False, add_generation_prompt=True)
        exchange = tokenizer.apply_chat_template(_EXCHANGE, tokenize=False)
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(f"{_OPTION} {name} cannot render a question and its answer: {error}") from None
    if _ANSWER not in exchange:
        raise UserError(f"{_OPTION} {name} does not write the messages of a chat. Give a Jinja chat template.")
    return prompt + exchange


def _tokens_by_shape(jinja: str, rendered: str) -> list[Any]:
    """The control tokens of a template that comes without a tokenizer."""
    tokens = []
    texts = _TOKEN_SHAPE.findall(rendered) + _BARRED_TOKEN.findall(jinja)
    # A generation prompt may open a tag that only an answer with reasoning closes.
    texts += [f"</{text[1:]}" for text in texts if f"</{text[1:]}" in jinja]
    for text in dict.fromkeys(texts):
        # Tags such as <think> are a part of the answer, and decoding must keep them.
        is_tag = text.startswith("</") or f"</{text[1:]}" in jinja
        tokens.append(AddedToken(text, special=not is_tag, normalized=False))
    return tokens
