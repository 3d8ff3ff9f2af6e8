"""Run the commands of docs/tutorial.md on a tiny model, and look for the lines that the page shows."""

import json
import re
from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import launching
from tiny_models import tiny_llama

PAGE = launching.CHECKOUT / "docs" / "tutorial.md"
PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
COMMAND_TIMEOUT_SECONDS = 300
PREEMPTED = 75
CTRL_C = "^C"

# What depends on the model or the machine, in the order of replacement.
VARIABLE_PARTS = [
    (r"^Reply:.*", "Reply:"),
    (r"^reached .*", "reached"),
    (r"\b(avx2|avx512|neon|portable)\b", "KERNEL"),
    (r"(?<![\w-])\d[\d,]*(\.\d+)?(e[-+]\d+)?( ?[kMG]i?B)?", "N"),
]


@dataclass
class Example:
    """An `sh` block of the page, and the lines of the `text` block after it."""

    command: str
    shown: list[str]


def examples():
    found = []
    for language, content in re.findall(r"^```(\w+)\n(.*?)\n```$", PAGE.read_text(), re.DOTALL | re.MULTILINE):
        if language == "sh":
            found.append(Example(content, []))
        else:
            found[-1].shown += content.splitlines()
    return found


def write_tiny_chat_model(folder):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    tiny_llama(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)


def without_figures(line):
    line = " ".join(line.split())
    for pattern, replacement in VARIABLE_PARTS:
        line = re.sub(pattern, replacement, line)
    return line


def run_example(example, folder):
    command = example.command
    expected_status = 0
    if CTRL_C in example.shown:
        # A tiny model's step is too short to hit from outside, so the process sends the signal to itself.
        step = re.search(r"Stopped at step (\d+)", "\n".join(example.shown))[1]
        command += f" --callbacks+=probes.At --callbacks.step {step} --callbacks.action SIGINT"
        expected_status = PREEMPTED
    result = launching.run(
        ["bash", "-e", "-c", command],
        cwd=folder,
        timeout=COMMAND_TIMEOUT_SECONDS,
        HF_HUB_OFFLINE="1",
        PET_MASTER_PORT=str(launching.free_port()),
    )
    assert result.returncode == expected_status, f"{command}\n{result.stdout}"
    return result.stdout.replace(f"{folder}/", "")


def assert_shown_in_order(shown, output):
    remaining = map(without_figures, output.splitlines())
    for line in shown:
        if line not in ("", "...", CTRL_C):
            assert without_figures(line) in remaining, f"The tutorial shows\n{line}\nbut the output is\n{output}"


def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    # A local folder takes precedence over a hub name, so the commands need no change.
    write_tiny_chat_model(tmp_path / PUBLIC_MODEL)
    for example in examples():
        assert_shown_in_order(example.shown, run_example(example, tmp_path))

    lines = (tmp_path / "runs" / "parrot" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 9))
    assert (tmp_path / "parrot" / "model.safetensors").is_file()
