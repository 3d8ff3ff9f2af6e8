"""Nothing in a row is misread: each published spelling gives the plain chat, or is refused with a remedy."""

import json

import pytest

from dstrainer.data.text.file_types import read_records
from dstrainer.data.text.records import Chat, Passage
from dstrainer.data.text.v1 import reading as reading_v1
from dstrainer.errors import UserError
from text_loading import write_jsonl

SYSTEM = {"role": "system", "content": "S"}
ASKS = {"role": "user", "content": "Q"}
ANSWERS = {"role": "assistant", "content": "A"}
HUMAN = {"from": "human", "value": "Q"}
GPT = {"from": "gpt", "value": "A"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "default": None}}}
FUNCTION = {"name": "weather", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "weather", "arguments": {"city": "Oslo", "unit": None}}
STRING_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}
RESULT = {"role": "tool", "content": "R"}


def calls(*functions):
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": f} for f in functions]}


def read(folder, row):
    (record,) = read_records(write_jsonl(folder, row), pack=False)
    return record


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "messages": [ASKS, ANSWERS]},
        {"system": "S", "messages": [SYSTEM, ASKS, ANSWERS]},
        {"system": "", "messages": json.dumps([SYSTEM, ASKS, ANSWERS]), "tools": "", "images": [], "label": None},
        {"system": "S", "prompt": [ASKS], "completion": [ANSWERS]},
        {"system": "S", "conversations": [HUMAN, GPT], "tools": "[]"},
        {"conversations": [{"from": "system", "value": "S"}, HUMAN | {"weight": None}, GPT]},
        {"conversation": [SYSTEM, ASKS, ANSWERS | {"tool_calls": [], "train": True}]},
        {"messages": [SYSTEM | {"train": False}, HUMAN, GPT]},
        {"system": "S", "instruction": "Q", "input": "", "output": "A", "history": []},
    ],
)
def test_spellings_of_a_chat(tmp_path, row):
    record = read(tmp_path, row)
    assert record.content == Chat([SYSTEM, ASKS, ANSWERS], None, [2])
    assert record.ignored_keys == ()


@pytest.mark.parametrize(
    "row",
    [
        {"tools": [TOOL], "messages": [ASKS, calls(CALL) | {"content": None}, RESULT, ANSWERS]},
        {"tools": json.dumps([TOOL]), "messages": [ASKS, calls(STRING_CALL), RESULT, ANSWERS]},
        {"tools": [json.dumps(TOOL)], "messages": [ASKS, calls(CALL), RESULT, ANSWERS]},
        {
            "functions": [FUNCTION | {"parameters": json.dumps(PARAMETERS)}],
            "messages": [ASKS, {"role": "assistant", "content": "", "function_call": STRING_CALL}, RESULT, ANSWERS],
        },
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                HUMAN,
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "R"},
                GPT,
            ],
        },
    ],
)
def test_spellings_of_a_tool_call(tmp_path, row):
    assert read(tmp_path, row).content == Chat([ASKS, calls(CALL), RESULT, ANSWERS], [TOOL], [1, 3])


def test_sharegpt_calls_in_parallel(tmp_path):
    row = {"conversations": [HUMAN, {"from": "function_call", "value": json.dumps([CALL, STRING_CALL])}]}
    assert read(tmp_path, row).content.messages == [ASKS, calls(CALL, CALL)]


def test_alpaca_with_input_and_history(tmp_path):
    row = {"instruction": "Add.", "input": "1, 2", "output": "A", "history": [["Q", "A"]], "prompt": "### Add."}
    record = read(tmp_path, row)
    assert record.content == Chat([ASKS, ANSWERS, {"role": "user", "content": "Add.\n1, 2"}, ANSWERS], None, [1, 3])
    assert record.ignored_keys == ("prompt",)


def test_a_rendered_text_wins_over_its_parts_and_that_is_said_once(tmp_path, caplog):
    row = {"instruction": "Q", "input": "", "output": "A", "text": "### Q ### A"}
    records = list(read_records(write_jsonl(tmp_path, row, row), pack=False))
    assert [record.content for record in records] == [Passage("### Q ### A", True, True)] * 2
    assert records[0].ignored_keys == ("instruction", "output")
    assert ['drop the "text" column' in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("flag", [{"train": False}, {"training": False}, {"loss": 0}, {"masked": True}, {"weight": 0}])
@pytest.mark.parametrize(("key", "asks", "answers"), [("messages", ASKS, ANSWERS), ("conversations", HUMAN, GPT)])
def test_a_flag_takes_the_loss_off_one_answer(tmp_path, flag, key, asks, answers):
    assert read(tmp_path, {key: [asks, answers | flag, asks, answers]}).content.trained_turns == [3]


@pytest.mark.parametrize("write", [dict, json.dumps])
def test_template_options(tmp_path, write):
    row = {"messages": [ASKS, ANSWERS], "chat_template_kwargs": write({"enable_thinking": False, "effort": None})}
    assert read(tmp_path, row).content.template_options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("row", "ignored"),
    [
        ({"id": 0, "messages": [ASKS, ANSWERS], "prompt": "Q", "source": None}, ("id", "prompt")),
        ({"text": "a", "system": "S", "labels": [1]}, ("system", "labels")),
        ({"prompt": "Q", "completion": "A", "tools": [TOOL]}, ("tools",)),
        ({"input_ids": [1, 2], "labels": [1, 2], "position_ids": [0, 1]}, ("position_ids",)),
    ],
)
def test_keys_that_nothing_reads_are_listed(tmp_path, row, ignored):
    assert read(tmp_path, row).ignored_keys == ignored


def with_arguments(arguments):
    return {"messages": [ASKS, calls({"name": "f", "arguments": arguments})]}


CHAT = {"messages": [ASKS, ANSWERS]}
REFUSED = [
    (CHAT | {"images": ["cat.jpg"]}, 'remove_columns(["images"])'),
    ({"text": "a", "audio": {"path": "a.wav"}}, '"audio", and CausalLM trains on text only'),
    ({"messages": [ASKS | {"images": ["cat.jpg"]}]}, 'message 1 of "messages" has "images"'),
    ({"messages": [ASKS | {"content": [{"type": "image_url", "text": ""}]}]}, 'a part of type "image_url"'),
    (CHAT | {"label": False}, "keep only the good rows"),
    ({"instruction": "Q", "output": "A", "kto_tag": False}, 'the "kto_tag" false'),
    ({"text": "a fine film", "label": 0}, 'remove_columns(["label"])'),
    ({"prompt": "Q", "chosen": "A", "rejected": "B"}, 'remove_columns(["chosen", "rejected"])'),
    (CHAT | {"train": False}, "Put that on its assistant messages"),
    ({"system": "T", "messages": [SYSTEM, ASKS]}, "a system message that differs"),
    (CHAT | {"system": ["S"]}, '"system" must be a string'),
    ({"messages": [ASKS | {"train": True}]}, "only the assistant is learned"),
    ({"messages": [ANSWERS | {"train": "false"}]}, "without quotes"),
    ({"messages": [ANSWERS | {"train_detail": [{"train": False}]}]}, '"train_detail". Loss is on whole messages'),
    ({"messages": [ANSWERS | {"content": [{"text": "A", "train": False}]}]}, "put the flag on the message"),
    ({"conversations": [{"from": "narrator", "value": "a"}]}, 'is "from" "narrator"'),
    ({"conversations": [{"from": "gpt", "text": "a"}]}, 'has no "value"'),
    ({"conversations": [{"from": "function_call", "value": '{"tool": "f"}'}]}, 'needs a "name"'),
    ({"instruction": "Q", "output": 4}, '"output" must be a string'),
    ({"instruction": "Q", "output": "A", "history": ["QA"]}, "[question, answer] pairs"),
    ({"instruction": "Q", "response": "A"}, "rename or add keys"),
    ({"messages": str([ASKS])}, "Write it with json.dumps"),
    (CHAT | {"chat_template_kwargs": "[1]"}, "must be a JSON object"),
    (CHAT | {"chat_template_kwargs": r'{"a": "\ud83d"}'}, "lone surrogate"),
    (with_arguments('{"a": 1} {"a": 2}'), "Extra data"),
    (with_arguments('{"a": 1, "a": 2}'), "'a' occurs twice"),
    (with_arguments(r'{"a": "\ud83d"}'), r"surrogate '\ud83d'"),
    (with_arguments('{"a": ' + "[" * 64 + "]" * 64 + "}"), "deeper than 64"),
    (CHAT | {"tools": "[" * 100_000}, 'in "tools", it nests deeper'),
]


@pytest.mark.parametrize(("row", "problem"), REFUSED, ids=[problem for _, problem in REFUSED])
def test_a_row_that_would_be_misread_is_refused(tmp_path, row, problem):
    path = write_jsonl(tmp_path, CHAT, row)
    with pytest.raises(UserError) as raised:
        list(read_records(path, pack=False))
    assert str(raised.value).startswith(f"{path}, line 2: ")
    assert problem in str(raised.value)


def test_an_earlier_run_reads_what_it_began_with(tmp_path):
    messages = [ASKS, calls(STRING_CALL) | {"train": False}]
    row = {"system": "S", "label": False, "chat_template_kwargs": {"a": 1}, "messages": messages}
    train = write_jsonl(tmp_path, row, name="train.jsonl")
    for name in ["LICENSE.txt", "test.jsonl", "train.csv", "train.jsonl.gz"]:
        (tmp_path / name).touch()
    files = reading_v1.find_files(tmp_path, "--task.data")
    assert [file.name for file in files] == ["LICENSE.txt", "test.jsonl", "train.jsonl"]
    assert [reading_v1.file_type(file).cache_tag for file in files] == [True, False, False]
    (record,) = reading_v1.read_records(train, pack=False)
    assert record.content == Chat(messages, None, [1])
