"""Each answer is learned after the ids that inference would give it, and nothing in a chat is lost in silence."""

import copy
import functools
import random

import pytest
from tokenizers import AddedToken

from chat_judge import TOOLS, answers, assistant, calls, chat, learned, published, result, tokenizer_for, user
from dstrainer.data.text.chat import sample_text
from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.records import Chat, RowError
from text_loading import spacing_tokenizer

END = "<|im_end|>"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
SYSTEM = {"role": "system", "content": "Be brief"}
TWO_TURNS = (user("a"), assistant("One"), user("b"), assistant("Two"))


def chatml(content="m.content"):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ " + content + " }}<|im_end|>\n{% endfor %}"


@functools.cache
def named(name):
    return tokenizer_for(published(name))


def encode(tokenizer, row):
    return ChatEncoder(tokenizer).encode([row])[0]


def said(tokenizer, *messages, **options):
    return answers(encode(tokenizer, chat(*messages, **options)), tokenizer)


def assert_contexts_of_inference(tokenizer, row, samples):
    expected = []
    for index in row.trained_turns:
        options = {"tools": row.tools, "add_generation_prompt": True} | row.template_options
        expected.append(tokenizer.apply_chat_template(row.messages[:index], **options)["input_ids"])
    assert [context for context, _ in learned(samples)] == expected


def count(token, samples, tokenizer):
    return sum(sample.ids.tolist().count(tokenizer.convert_tokens_to_ids(token)) for sample in samples)


def test_each_chat_gets_its_own_samples_and_untrained_answers_are_context():
    tokenizer = named("qwen3")
    rows = [chat(*TWO_TURNS), Chat(list(TWO_TURNS), None, []), Chat(list(TWO_TURNS), None, [3])]
    encoded = ChatEncoder(tokenizer).encode(rows)
    assert [len(samples) for samples in encoded] == [2, 0, 1]
    assert answers(encoded[2], tokenizer) == ["<think>\n\n</think>\n\nTwo" + END]
    assert_contexts_of_inference(tokenizer, rows[2], encoded[2])


def test_no_token_spans_the_end_of_the_prompt():
    tokenizer = named("smollm2")
    row = chat(*TWO_TURNS, user("c"), assistant(f"\n{END}"), user("d"), assistant("Four"))
    samples = encode(tokenizer, row)
    assert answers(samples, tokenizer) == ["One" + END, "Two" + END, f"\n{END}{END}", "Four" + END]
    # The last context has both line feeds in one token, so it does not go on from the third answer.
    assert [len(learned([sample])) for sample in samples] == [3, 1]
    assert [answer.count(tokenizer.convert_tokens_to_ids(END)) for _, answer in learned(samples)] == [1] * 4
    row.messages[5] = assistant("\nThree")
    assert_contexts_of_inference(tokenizer, row, encode(tokenizer, row))


def swallowing_tokenizer():
    """As Phi-3's: a space before the text, and control tokens that swallow the spaces after them."""
    tokenizer = copy.deepcopy(spacing_tokenizer())
    tags = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_tokens([AddedToken(tag, rstrip=True, special=True, normalized=False) for tag in tags])
    tokenizer.chat_template = published("phi3")
    return tokenizer


def spacing(name):
    tokenizer = copy.deepcopy(spacing_tokenizer())
    tokenizer.chat_template = published(name)
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(functools.partial(named, name), id=name) for name in ["smollm2", "llama3", "qwen3", "glm4moe"]),
        pytest.param(functools.partial(spacing, "mistral"), id="no added token in the header"),
        pytest.param(swallowing_tokenizer, id="tokens swallow spaces"),
    ],
)
def test_random_chats_have_the_contexts_of_inference_on_the_fast_and_the_slow_way(make):
    tokenizer = make()
    generator = random.Random(0)
    rows = []
    for _ in range(40):
        words = ["".join(generator.choices(["the", "{0}", " ", "\n", "\n\n", "no."], k=3)) for _ in range(6)]
        messages = [[user, assistant][index % 2](text) for index, text in enumerate(words)]
        rows.append(Chat(messages, None, sorted(generator.sample([1, 3, 5], generator.randint(1, 3)))))
    encoder = ChatEncoder(tokenizer)
    for row, samples in zip(rows, encoder.encode(rows), strict=True):
        assert_contexts_of_inference(tokenizer, row, samples)
        # With a further key a chat is not plain, and is rendered turn by turn.
        [slow] = encoder.encode([Chat([message | {"id": 1} for message in row.messages], None, row.trained_turns)])
        assert learned(samples) == learned(slow)


def test_a_long_plain_chat_is_rendered_once(monkeypatch):
    tokenizer = tokenizer_for(published("llama3"))
    encoder = ChatEncoder(tokenizer)
    encoder.encode([chat(*[user("a\n"), assistant("b")] * 20)])
    renders = []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or render(*a, **k))
    [[sample]] = encoder.encode([chat(*[user("c"), assistant("d\n")] * 20)])
    assert answers([sample], tokenizer) == ["d<|eot_id|>"] * 20
    assert len(renders) == 1


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("{{ messages | length > 2 and messages[2].content == 'b' }}" + chatml() + PROMPT, id="whole"),
        pytest.param(
            chatml() + PROMPT.replace("\n", "\n{{ '<think></think>' if '/no' in messages[-1].content }}"), id="prompt"
        ),
    ],
)
def test_a_template_that_reads_the_words_is_not_taken_for_its_outline(source):
    tokenizer = tokenizer_for(source)
    row = chat(user("a /no"), *TWO_TURNS[1:])
    assert_contexts_of_inference(tokenizer, row, encode(tokenizer, row))


def test_a_template_that_moves_the_system_message_to_the_last_question():
    is_last_question = "loop.last and m.role == 'user' and messages[0].role == 'system'"
    content = f"(messages[0].content if {is_last_question} else '') + m.content"
    tokenizer = tokenizer_for(chatml(content).replace("in messages", "in messages if m.role != 'system'") + PROMPT)
    row = chat(SYSTEM, *TWO_TURNS)
    samples = encode(tokenizer, row)
    assert answers(samples, tokenizer) == ["One" + END, "Two" + END]
    assert_contexts_of_inference(tokenizer, row, samples)


def test_a_template_without_a_stop_token_gets_the_eos_token():
    source = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n\n{% endfor %}"
    tokenizer = tokenizer_for(source + "{{ '### assistant\n' if add_generation_prompt }}")
    assert said(tokenizer, *TWO_TURNS) == ["One</s>", "Two</s>"]


def test_the_generation_config_decides_between_two_closing_tokens():
    tokenizer = named("cohere2")
    [samples] = ChatEncoder(tokenizer, [tokenizer.convert_tokens_to_ids("<|END_RESPONSE|>")]).encode([chat(*TWO_TURNS)])
    assert answers(samples, tokenizer) == ["One<|END_RESPONSE|>", "Two<|END_RESPONSE|>"]
    assert said(tokenizer, *TWO_TURNS[:2]) == ["One<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nWhy\n</think>\n\nSo" + END),
        ("qwen3_8", "Why\n</think>\n\nSo" + END),
        ("qwen3_5_nothink", "Why\n</think>\n\nSo" + END),
        ("deepseek_r1_distill", "Why\n</think>\n\nSo<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("gemma4", "<|channel>thought\nWhy\n<channel|>So<turn|>"),
        ("gptoss", "<|channel|>analysis<|message|>Why<|end|><|start|>assistant<|channel|>final<|message|>So<|return|>"),
        ("smollm2", "<think>\nWhy\n</think>\n\nSo" + END),
    ],
)
def test_every_way_to_give_reasoning_is_learned_in_the_model_s_format(name, expected):
    forms = [assistant("So", **{key: "Why"}) for key in ("reasoning_content", "thinking", "reasoning")]
    forms.append(assistant("<think>\nWhy\n</think>\n\nSo", thinking=None))
    encoded = ChatEncoder(named(name)).encode([chat(user("a"), form) for form in forms])
    assert [answers(samples, named(name)) for samples in encoded] == [[expected]] * 4


def test_inline_reasoning_stays_as_written_where_the_template_has_no_format():
    tokenizer = named("smollm2")
    row = chat(user("a"), assistant("<think>Why</think> So"), user("b"), assistant("x\n</think>\ny"))
    [sample] = encode(tokenizer, row)
    assert sample.ids.tolist() == tokenizer.apply_chat_template(row.messages)["input_ids"]


def test_a_closing_tag_alone_ends_reasoning_unless_it_is_talked_about():
    tokenizer = named("qwen3_thinking_2507")
    assert said(tokenizer, user("a"), assistant("Why\n</think>\n\nSo")) == ["Why\n</think>\n\nSo" + END]
    samples = encode(tokenizer, chat(user("a"), assistant("Write </think> last")))
    assert answers(samples, tokenizer) == ["\n</think>\n\nWrite </think> last" + END]
    assert count("</think>", samples, tokenizer) == 1


def test_options_reach_the_template_and_not_transformers():
    tokenizer = tokenizer_for("{{ tokenize }} {{ chat_template }} {{ documents[0] }} {{ mood }}" + chatml() + PROMPT)
    options = {"tokenize": True, "chat_template": "x", "documents": [END], "mood": "calm", "truncation": True}
    [sample] = encode(tokenizer, chat(*TWO_TURNS, **options))
    assert tokenizer.decode(sample.ids).startswith(f"True x {END} calm<|im_start|>")
    assert count(END, [sample], tokenizer) == 4
    assert said(named("qwen3"), *TWO_TURNS, enable_thinking=False) == ["One" + END, "Two" + END]


def test_a_row_with_tools_goes_to_the_template_named_for_them():
    tokenizer = tokenizer_for(published("qwen2_5"))
    tokenizer.chat_template = {"default": published("smollm2"), "tool_use": published("qwen2_5")}
    rows = [chat(*TWO_TURNS), chat(user("a"), calls(1), result(1), assistant("One"), tools=TOOLS)]
    for row, samples in zip(rows, ChatEncoder(tokenizer).encode(rows), strict=True):
        assert_contexts_of_inference(tokenizer, row, samples)
    del tokenizer.chat_template["default"]
    with pytest.raises(RowError, match=r'\(tool_use\) is named "default"'):
        encode(tokenizer, rows[0])


def test_arguments_go_as_json_to_a_template_that_prints_them():
    [call, _] = said(named("deepseekv3_v2"), user("a"), calls(1), result(1), assistant("One"))
    assert '```json\n{"city": "zzcity1"}\n```' in call


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        pytest.param(chatml() + PROMPT, id="not in the template"),
        pytest.param("{{ '<answer>' if messages[0].role != 'system' }}" + chatml() + PROMPT, id="default system"),
        pytest.param("Use <answer></answer> tags." + chatml() + PROMPT, id="fixed system"),
    ],
)
def test_a_token_that_the_user_added_is_learned_as_that_token(source, special):
    tokenizer = tokenizer_for(chatml())
    tokenizer.chat_template = source
    tags = [AddedToken(tag, special=special) for tag in ("<answer>", "</answer>")]
    tokenizer.add_tokens([*tags, "role"])
    row = chat(user("<answer>?"), assistant("<answer>role</answer>"))
    [sample] = encode(tokenizer, row)
    assert sample.ids.tolist() == tokenizer.apply_chat_template(row.messages)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(learned([sample])[0][1]) == ["<answer>", "role", "</answer>", END]


def test_an_answer_goes_on_from_what_the_prompt_has_started():
    tokenizer = tokenizer_for(chatml() + PROMPT.replace("\n", "\n<work>"))
    assert said(tokenizer, user("a"), assistant("<work>One")) == ["One" + END]
    with pytest.raises(RowError, match="message 2 in a way that does not continue its own prompt"):
        said(tokenizer, user("a"), assistant("One"))


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("qwen2_5", END),
        ("qwen2_5", "</s>"),
        ("qwen2_5", "<s>"),
        ("laguna_v4", "</assistant>"),
        ("lfm2_2_5", END),
        ("qwen3_coder", END),
        ("glm4moe", "<|observation|>"),
        ("gptoss", "<|end|>"),
    ],
)
def test_a_quoted_control_token_stays_text_wherever_it_is(name, token):
    def row(text):
        call = calls(1, reasoning_content=f"x{text}")
        call["tool_calls"][0]["function"]["arguments"] = {"city": text, "more": [text]}
        tools = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"description": text}}]
        return chat(user(text), call, result(1) | {"content": text}, assistant(f"{text}\nx"), tools=tools)

    tokenizer = named(name)
    quoting, plain = ChatEncoder(tokenizer).encode([row(token), row("QUOTE")])
    assert count(token, quoting, tokenizer) == count(token, plain, tokenizer)
    texts = [tokenizer.decode(sample.ids).replace("QUOTE", token) for sample in plain]
    assert [tokenizer.decode(sample.ids) for sample in quoting] == texts


def test_calls_and_results_written_into_the_content_keep_their_tokens():
    tokenizer = named("qwen3")
    call = assistant("<think>\nWhy\n</think>\n\n<tool_call>\n{}\n</tool_call>")
    row = chat(user("a"), call, user("<tool_response>\nnoon\n</tool_response>"), assistant("Noon"))
    [sample] = encode(tokenizer, row)
    assert sample.ids.tolist() == tokenizer.apply_chat_template(row.messages)["input_ids"]
    assert count("<tool_call>", encode(tokenizer, chat(user("<tool_call>"), assistant("No"))), tokenizer) == 0


def two_calls():
    return assistant("", tool_calls=calls(1)["tool_calls"] + calls(2)["tool_calls"])


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("smollm2", chat(user("a"), calls(1)), 'leaves "tool_calls" out'),
        ("smollm2", chat(*TWO_TURNS, tools=TOOLS), 'leaves "tools" out'),
        ("qwen3", chat(user("a"), assistant("", function_call={"name": "f"})), 'leaves "function_call" out'),
        ("gptoss", chat(user("a"), two_calls(), tools=TOOLS), "only one of a message's"),
        ("llama3_1", chat(user("a"), calls(1) | {"content": "a"}, tools=TOOLS), "but not both"),
        ("gptoss", chat(*TWO_TURNS[:2], SYSTEM, *TWO_TURNS[2:]), 'message 3, which has the role "system"'),
        ("phi3", chat(*TWO_TURNS[:2], result(1), assistant("Two")), 'message 3, which has the role "tool"'),
        ("gemma", chat(SYSTEM, *TWO_TURNS), "System role not supported"),
        ("qwen3", chat(user("a"), assistant("b", thinking="c"), enable_thinking=False), '"enable_thinking": true'),
        ("gemma4_v2", chat(user("a"), assistant("b", thinking="c")), "leaves reasoning out"),
        ("qwen3", chat(user("a"), assistant("b", thinking="c", reasoning="d")), "Keep one of them"),
        ("qwen3", chat(user("a"), assistant("<think>d</think>b", thinking="c")), "Keep one of them"),
        ("qwen3", chat(user("a"), assistant("b", thinking=["c"])), "not a string"),
        ("qwen3", chat(*TWO_TURNS, add_generation_prompt=True), 'cannot set "add_generation_prompt"'),
        ("qwen3", chat(user("\ufdd0"), assistant("b")), "U\\+FDD0"),
        ("llava_next", chat(assistant("Welcome")), "starts with the assistant"),
        ("smollm2", chat(*TWO_TURNS * 501), "1,002 answers to learn, and the limit is 1,000"),
    ],
)
def test_what_would_be_lost_is_refused_with_a_remedy(name, row, problem):
    with pytest.raises(RowError, match=problem):
        encode(named(name), row)


def test_a_tool_in_a_schema_that_the_template_does_not_read_is_refused():
    tokenizer = tokenizer_for("{{ tools | selectattr('function') | list | tojson }}" + chatml() + PROMPT)
    with pytest.raises(RowError, match='leaves out "clock" of "tools"'):
        said(tokenizer, *TWO_TURNS, tools=[{"name": "clock"}])


@pytest.mark.parametrize("more", [{}, {"thinking": "Why"}])
def test_a_row_whose_samples_grow_too_large_is_refused(monkeypatch, more):
    monkeypatch.setattr(sample_text, "MAX_CHARS", 5_000)
    with pytest.raises(RowError, match="more than 5,000 characters"):
        said(named("qwen3"), *[user("a" * 500), assistant("b", **more)] * 5)


def test_a_stop_token_that_the_tokenizer_splits_is_refused():
    tokenizer = tokenizer_for(published("smollm2"))
    tokenizer.split_special_tokens = True
    with pytest.raises(RowError, match="split_special_tokens"):
        said(tokenizer, *TWO_TURNS)
