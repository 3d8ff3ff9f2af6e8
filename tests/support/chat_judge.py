"""Judge the samples of a chat by `apply_chat_template` and by marker words, with none of the encoder's code."""

import datetime
import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path

from jinja2 import TemplateError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from dstrainer.data.text.records import Chat

PUBLISHED = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"
MARKER = re.compile(r"zz[a-z]+\d")
EOS = "</s>"

_TAG = re.compile(r"<[|\uff5c][^<>\s'+]+>|<[a-z_]+\|>|</?[a-z_]+>|\[/?[A-Z_]+\]")
# Some templates put these together from the role.
_ROLE_TAGS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
# What the models' generation configs stop at. The first group that a template has is its own.
_STOP_TOKENS = [
    ["<|return|>", "<|call|>"],
    ["<|observation|>", "<|user|>"],
    ["<turn|>", "<|tool_response>"],
    ["<|eot_id|>", "<|eom_id|>"],
    ["<|content_model_end_sampling|>"],
    ["<end_of_utterance>"],
    ["<|END_OF_TURN_TOKEN|>"],
    ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    ["<end_of_turn>"],
    ["</assistant>"],
    ["<|im_end|>"],
    ["<|eot|>"],
    ["<|end|>"],
]
_THINK_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>")]


def published(name):
    return (PUBLISHED / f"{name}.jinja").read_text()


@functools.cache
def _byte_level_rules():
    backend = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\s*\n+| ?\w+| ?[^\s\w]+|\s+"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    # Two line feeds are one token, as in the real ones. That is where a prompt and its answer can run together.
    backend.train_from_iterator(["assistant user system model zz to the\n\n", "\n\n\n"], trainer)
    return backend.to_str()


def stop_tokens(source):
    return [*next((group for group in _STOP_TOKENS if group[0] in source), []), EOS]


def tokenizer_for(source):
    """A small tokenizer with the template's tags as tokens. As in the real ones, only some of them are special."""
    backend = Tokenizer.from_str(_byte_level_rules())
    tags = sorted({*_TAG.findall(source), *_ROLE_TAGS, *stop_tokens(source)})
    backend.add_tokens([AddedToken(tag, special="|" in tag, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=EOS, chat_template=source)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(number, **more):
    function = {"name": "weather", "arguments": {"city": f"zzcity{number}"}}
    return assistant("", tool_calls=[{"id": f"abcdefgh{number}", "type": "function", "function": function}], **more)


def result(number):
    return {"role": "tool", "name": "weather", "tool_call_id": f"abcdefgh{number}", "content": f"zzresult{number}"}


_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "City"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "zztool1", "parameters": _CITY}}]


def chat(*messages, tools=None, **options):
    trained = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return Chat(list(messages), tools, trained, options)


def learned(samples):
    """The ids before each unbroken run that carries loss, and the ids of that run."""
    pairs = []
    for sample in samples:
        start = 0
        for trained, run in itertools.groupby(sample.trained.tolist()):
            end = start + len(list(run))
            if trained:
                pairs.append((sample.ids[:start].tolist(), sample.ids[start:end].tolist()))
            start = end
    return pairs


def answers(samples, tokenizer):
    return [tokenizer.decode(answer) for _, answer in learned(samples)]


def _forms(messages):
    """The ways in which a user of the template might have to write these messages."""

    def with_json_arguments(message):
        message = json.loads(json.dumps(message))
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        return message

    yield [message | {"content": message["content"] or None} for message in messages]
    yield messages
    yield [with_json_arguments(message) for message in messages]
    yield [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def _on_the_fixed_date(call):
    return repr(datetime.date(2025, 1, 1).strftime(call[1].strip("'\"")))


class Judge:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.stop_ids = tokenizer.convert_tokens_to_ids(stop_tokens(tokenizer.chat_template))

    def render(self, messages, row, **options):
        options = row.template_options | options
        source = self.tokenizer.chat_template
        options["chat_template"] = re.sub(r"strftime_now\((.*?)\)", _on_the_fixed_date, source)
        return self.tokenizer.apply_chat_template(messages, tools=row.tools, tokenize=False, **options)

    def form_that_renders(self, row):
        """The messages in a form of which transformers writes all but the reasoning, or None."""
        wanted = [[message["content"], message.get("tool_calls")] for message in row.messages]
        wanted = set(MARKER.findall(json.dumps([wanted, row.tools])))
        for messages in _forms(row.messages):
            try:
                text = self.render(messages, row)
            except (TemplateError, TypeError):
                continue
            if wanted <= set(MARKER.findall(text)) and "{'city'" not in text and not self._loses_stop(messages, row):
                return messages
        return None

    def _loses_stop(self, messages, row):
        """One template ends a turn with a call only if its content is a string."""
        if all(message["content"] is not None for message in messages):
            return False
        try:
            texts = [self.render(form, row) for form in (messages, row.messages)]
        except (TemplateError, TypeError):
            return False
        stop = self.tokenizer.decode(self.stop_ids[0])
        return texts[0].count(stop) < texts[1].count(stop)

    def check(self, row, messages, samples):
        pairs = learned(samples)
        assert len(pairs) == len(row.trained_turns)
        options = self._options(row, messages)
        for index, (context_ids, answer_ids) in zip(row.trained_turns, pairs, strict=True):
            context = self.render(messages[:index], row, add_generation_prompt=True, **options)
            assert context_ids == self.tokenizer.encode(context, add_special_tokens=False), (index, context)
            self._check_answer(row.messages[index], context, answer_ids)
            written = self.render(messages[: index + 1], row, **options)
            self._check_against_written(context, self.tokenizer.decode(answer_ids), written)
        # A sample is only split off where the next context does not go on from it.
        for sample, following in itertools.pairwise(samples):
            before = list(itertools.chain(*learned([sample])[-1]))
            assert learned([following])[0][0][: len(before)] != before

    def _options(self, row, messages):
        """A model only reasons if its prompt has not closed the think block."""
        prompt = self.render(messages[: row.trained_turns[0]], row, add_generation_prompt=True).rstrip()
        reasons = any("reasoning_content" in message for message in row.messages)
        if reasons and prompt.endswith(tuple(closing for _, closing in _THINK_TAGS)):
            return {"enable_thinking": True, "thinking": True}
        return {}

    def _check_answer(self, message, context, answer_ids):
        answer = self.tokenizer.decode(answer_ids)
        own = [message.get("reasoning_content"), message["content"], message.get("tool_calls")]
        assert MARKER.findall(answer) == MARKER.findall(json.dumps(own)), answer
        assert [token for token in answer_ids if token in self.stop_ids] == answer_ids[-1:], answer
        if "<|observation|>" in self.tokenizer.chat_template:
            assert answer.endswith("<|observation|>" if "tool_calls" in message else "<|user|>"), answer
        # Reasoning, and nothing else, is in a think block, which is opened and closed at most once.
        turn = MARKER.split(context)[-1] + answer
        for opening, closing in _THINK_TAGS:
            assert turn.count(opening) <= turn.count(closing) <= 1, turn
            if closing in turn:
                assert MARKER.findall(turn.partition(closing)[0]) == MARKER.findall(own[0] or ""), turn
                assert opening in turn or not own[0], turn

    def _check_against_written(self, context, answer, written):
        """Where the template writes all of the answer after its own prompt, that is the answer."""
        rest = written[len(context) :]
        stays_open = context.rstrip().endswith("<think>") and "</think>" not in rest
        if written.startswith(context) and not stays_open and MARKER.findall(rest) == MARKER.findall(answer):
            assert rest.startswith(answer) or answer in (rest + "<|user|>", rest + "<|observation|>"), (answer, rest)
