"""Every template that trl publishes gives the right mask, or a message that says what to pass."""

import collections

import pytest

from chat_judge import (
    PUBLISHED,
    TOOLS,
    Judge,
    assistant,
    calls,
    chat,
    learned,
    published,
    result,
    tokenizer_for,
    user,
)
from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.records import RowError

NAMES = sorted(path.stem for path in PUBLISHED.glob("*.jinja"))
Q1, Q2, Q3 = (user(f"zzquestion{number}") for number in (1, 2, 3))
A1, A2, A3 = (assistant(f"zzanswer{number}") for number in (1, 2, 3))
R1, R2, R3 = ({"reasoning_content": f"zzreason{number}"} for number in (1, 2, 3))
CHATS = {
    "multi-turn": chat(Q1, A1, Q2, A2, Q3, A3),
    "system": chat({"role": "system", "content": "zzsystem1"}, Q1, A1, Q2, A2),
    "reasoning": chat(Q1, A1 | R1, Q2, A2, Q3, A3 | R3),
    "tools": chat(Q1, calls(1), result(1), A1, Q2, calls(2), result(2), A2, tools=TOOLS),
    "tools and reasoning": chat(Q1, calls(1) | R1, result(1), calls(2), result(2), A1 | R2, Q2, A2 | R3, tools=TOOLS),
}


def outcomes(name):
    """For each chat: "right", "refused", or "cannot render" if transformers itself leaves part of it out."""
    tokenizer = tokenizer_for(published(name))
    judge = Judge(tokenizer)
    encoder = ChatEncoder(tokenizer, judge.stop_ids)
    found = {}
    for kind, row in CHATS.items():
        messages = judge.form_that_renders(row)
        try:
            [samples] = encoder.encode([row])
        except RowError as error:
            assert "--task.chat_template" in str(error), (name, kind)
            found[kind] = "refused" if messages else "cannot render"
            continue
        assert messages, f"{name} drops part of the {kind} chat in silence"
        try:
            judge.check(row, messages, samples)
        except AssertionError as error:
            raise AssertionError(f"{name} has a wrong mask on the {kind} chat") from error
        found[kind] = "right"
    return found


def test_published_templates_give_the_right_mask():
    results = [outcomes(name) for name in NAMES if not name.endswith("_training")]
    for kind in CHATS:
        counts = collections.Counter(found[kind] for found in results)
        print(kind, dict(counts))
        assert counts["right"] >= 0.95 * (counts["right"] + counts["refused"])
        assert counts["right"] > len(results) / 2
    assert sum("refused" not in found.values() for found in results) >= 0.95 * len(results)


def trained_indices(mask):
    return {index for index, trained in enumerate(mask) if trained}


def test_the_mask_agrees_with_the_marks_of_the_training_templates():
    """The marks may also cover what a model never generates: its prompt, and a line feed or EOS after its stop."""
    row = CHATS["multi-turn"]
    compared = 0
    names = [name for name in NAMES if name.endswith("_training")]
    for name in names:
        tokenizer = tokenizer_for(published(name))
        judge = Judge(tokenizer)
        messages = judge.form_that_renders(row)
        [samples] = ChatEncoder(tokenizer).encode([row])
        judge.check(row, messages, samples)
        marked = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
        if samples[0].ids.tolist() != marked["input_ids"]:
            # The template's one sequence is not what inference gives each answer.
            continue
        ours = trained_indices(samples[0].trained)
        theirs = trained_indices(marked["assistant_masks"])
        assert ours <= theirs, name
        header = tokenizer.decode(learned(samples)[0][0]).partition(Q1["content"])[2]
        for index in theirs - ours - {len(marked["input_ids"]) - 1}:
            assert tokenizer.decode(marked["input_ids"][index]).strip() in header, name
        compared += 1
    print("compared with marks:", compared, "of", len(names))
    assert compared > len(names) / 2


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("gemma4_v10", ["<|tool_response>", "<turn|>"]),
        ("inkling", ["<|content_model_end_sampling|>"] * 2),
    ],
)
def test_stop_tokens_are_found_without_a_generation_config(name, ends):
    tokenizer = tokenizer_for(published(name))
    encoder = ChatEncoder(tokenizer)
    [samples] = encoder.encode([chat(Q1, calls(1), result(1), A1, tools=TOOLS)])
    assert [tokenizer.decode(answer[-1]) for _, answer in learned(samples)] == ends
    assert set(tokenizer.convert_ids_to_tokens(encoder.template_stop_ids())) == set(ends)
