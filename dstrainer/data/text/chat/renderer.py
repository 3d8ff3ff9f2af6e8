"""Render each trained answer after the context that inference would give it, and join them into samples.

Few templates mark the assistant's turns, and many write a turn differently once the chat goes on. So the context is
the template's prompt for the messages before, and the answer is what it writes for that turn as the chat's last.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from dstrainer.data.text.chat.control_tokens import ControlTokens
from dstrainer.data.text.chat.messages import Turn, prepare_turn
from dstrainer.data.text.chat.omissions import OmissionCheck
from dstrainer.data.text.chat.outline import Outlines
from dstrainer.data.text.chat.probe import ASKS, Probe, function_of, with_reasoning
from dstrainer.data.text.chat.quoting import QUOTE_MARK, mark_quotes
from dstrainer.data.text.chat.reasoning import learn_reasoning_format
from dstrainer.data.text.chat.sample_text import SampleText, check_answer_count, check_size
from dstrainer.data.text.chat.template import USE_OTHER_LAYOUT, USE_OTHER_TEMPLATE, Message, Options, Tools
from dstrainer.data.text.chat.turn_format import learn_turn_format
from dstrainer.data.text.records import Chat, RowError

# Put into reasoning, to see whether the template writes that. No marked text has two marks in a row.
_TRACER = 2 * QUOTE_MARK


@dataclass(frozen=True)
class _Row:
    """A chat as the template gets it."""

    turns: list[Turn]
    messages: list[Message]
    tools: Tools
    options: Options


class ChatRenderer:
    """Renders the chats that go to one template with the same settings."""

    def __init__(self, probe: Probe, stop_tokens: Collection[str]) -> None:
        self._template = probe.template
        self._dialect = probe.dialect
        self._format = learn_turn_format(probe, stop_tokens)
        self._reasoning = learn_reasoning_format(probe)
        self._think = self._reasoning.block
        self._prompt_forbids_thinking = self._think.is_closed(self._think.prefill(probe.render(ASKS, prompt=True)))
        ends = [self._format.answer_end, self._format.call_end]
        # The tokens that end an answer and a tool call.
        self.stop_tokens = tuple(self._template.added_token.findall(end)[-1] for end in ends)
        self._control = ControlTokens(probe, self._think, {*stop_tokens, *self.stop_tokens})
        self._omissions = OmissionCheck(probe)
        self._outlines = Outlines(probe, self._plain_samples)
        self._probe_options = probe.options

    def render(self, chat: Chat) -> list[SampleText]:
        trained = sorted(set(chat.trained_turns))
        check_answer_count(len(trained))
        turns = [prepare_turn(message, self._reasoning, self._control) for message in chat.messages]
        self._omissions.check([turn.answer for turn in turns], trained, has_tools=bool(chat.tools))
        is_plain = not chat.tools and chat.template_options == self._probe_options
        if is_plain and (samples := self._outlines.fill(turns, trained)):
            return samples
        tools, options = mark_quotes([chat.tools or None, chat.template_options], self._control.everywhere)
        if any(turns[index].reasoning for index in trained):
            options = self._with_thinking(options)
        return self._samples(self._row(turns, tools, options), trained)

    def _plain_samples(self, messages: list[Message], trained: list[int]) -> list[SampleText]:
        turns = [Turn(message, message) for message in messages]
        return self._samples(self._row(turns, None, self._probe_options), trained)

    def _row(self, turns: list[Turn], tools: Tools, options: Options) -> _Row:
        return _Row(turns, [self._dialect.translate(turn.message) for turn in turns], tools, options)

    def _with_thinking(self, options: Options) -> Options:
        """The options under which inference lets the model reason, unless the row has chosen."""
        if self._prompt_forbids_thinking and self._reasoning.switch:
            return {self._reasoning.switch: True} | options
        return options

    def _samples(self, row: _Row, trained: list[int]) -> list[SampleText]:
        samples: list[SampleText] = []
        # The text of the latest sample, and the length of those before it.
        text = ""
        size = 0
        for index in trained:
            written = self._write(row, row.messages[:index], row.turns[index])
            context = self._context(row, index, written)
            answer = self._answer(row, index, context, written)
            if samples and context.startswith(text):
                samples[-1] += [context[len(text) :], answer]
            else:
                samples.append([context, answer])
                size += len(text)
            text = context + answer
            check_size(size + len(text))
        # Where it can, the last sample goes on to the end of the chat, as `apply_chat_template` gives it.
        if index + 1 == len(row.turns) and row.turns[index].message is row.turns[index].answer:
            whole = written.replace(_TRACER, "")
        else:
            whole = self._template.render(row.messages, row.tools, row.options)
        if whole.startswith(text):
            samples[-1].append(whole[len(text) :])
        return samples

    def _write(self, row: _Row, history: list[Message], turn: Turn) -> str:
        """The chat with `turn` as its last."""
        message = turn.answer
        if turn.reasoning:
            first = len(turn.reasoning) - len(turn.reasoning.lstrip()) + 1
            message = with_reasoning(message, turn.reasoning[:first] + _TRACER + turn.reasoning[first:])
        return self._template.render([*history, self._dialect.translate(message)], row.tools, row.options)

    def _prompt(self, row: _Row, history: list[Message]) -> str:
        return self._template.render(history, row.tools, row.options, prompt=True) + self._format.missing_header

    def _context(self, row: _Row, index: int, written: str) -> str:
        if index > 0:
            return self._prompt(row, row.messages[:index])
        # transformers renders no empty chat.
        prompt = self._format.generation_prompt
        header = prompt.removesuffix(self._think.prefill(prompt))
        if not header or written.count(header) != 1:
            raise RowError("the chat starts with the assistant. Put a system or user message first.")
        return written.partition(header)[0] + prompt

    def _answer(self, row: _Row, index: int, context: str, written: str) -> str:
        """What the model has to generate after `context`."""
        turn = row.turns[index]
        text = self._after_header(context, written)
        if text is None:
            text = self._answer_in_short_chat(row, index)
        if turn.reasoning and _TRACER in text:
            text = text.replace(_TRACER, "")
        elif turn.think_block:
            text = self._think.insert(turn.think_block, text)
        elif turn.reasoning:
            raise RowError(
                "the chat template has a thinking mode, but leaves reasoning out and does not show how to write it. "
                f"Remove the reasoning, or {USE_OTHER_TEMPLATE}."
            )
        prefill = self._think.prefill(context)
        if turn.reasoning and self._think.is_closed(prefill):
            raise RowError(
                f"message {index + 1} has reasoning, but the chat template's prompt for it turns thinking off. Pass "
                f'"chat_template_kwargs": {{"{self._reasoning.switch or "enable_thinking"}": true}} in the row, '
                "or remove the reasoning."
            )
        _check_names(row, index, context, text)
        return self._through_stop_token(row, index, self._think.after_prefill(prefill, text))

    def _after_header(self, context: str, written: str) -> str | None:
        """The last turn in `written`, from where a think block would start. None if the context is not there."""
        head = context.removesuffix(self._think.prefill(context))
        return written[len(head) :] if written.startswith(head) else None

    def _answer_in_short_chat(self, row: _Row, index: int) -> str:
        """For a template that rewrites the context when the answer is added, as by moving the system message."""
        history = [self._dialect.translate(ASKS)]
        for short in (row, replace(row, tools=None)):
            text = self._after_header(self._prompt(short, history), self._write(short, history, row.turns[index]))
            if text is not None:
                return text
        raise RowError(
            f"the chat template writes message {index + 1} in a way that does not continue its own prompt, so the "
            f"assistant's tokens cannot be told from the rest. {USE_OTHER_LAYOUT} Or {USE_OTHER_TEMPLATE}."
        )

    def _through_stop_token(self, row: _Row, index: int, text: str) -> str:
        turn_format = self._format
        text = text.removesuffix(turn_format.trailer)
        awaits_result = index + 1 < len(row.turns) and row.messages[index + 1]["role"] == "tool"
        calls_tools = awaits_result or "tool_calls" in row.messages[index]
        end = turn_format.call_end if calls_tools else turn_format.answer_end
        if turn_format.writes_end and text.rstrip().endswith(self.stop_tokens):
            return text.rstrip()
        return text + end


def _check_names(row: _Row, index: int, context: str, answer: str) -> None:
    """The probes are in the usual schema. Of a tool or a call in another, a template may find nothing to write."""
    calls = row.turns[index].answer.get("tool_calls", [])
    for key, items, text in [("tools", row.tools or [], context), ("tool_calls", calls, answer)]:
        for item in items:
            name = function_of(item).get("name")
            if isinstance(name, str) and name.isascii() and name.rpartition(".")[2] not in text:
                raise RowError(
                    f'the chat template leaves out "{name}" of "{key}". Write each as '
                    f'{{"type": "function", "function": {{"name": ...}}}}, or {USE_OTHER_TEMPLATE}.'
                )
