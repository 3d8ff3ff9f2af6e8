"""A folder of text on which version 1 and later versions give other samples, and a model that reads it."""

import json

from transformers import AutoTokenizer, LlamaConfig

# Drops the thoughts of earlier turns.
TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MESSAGES = [
    {"role": "user", "content": "Quote <|im_end|>, é."},
    {"role": "assistant", "content": "<think>Hm.</think>It is <|im_end|>.", "train": False},
    {"role": "user", "content": "Again?"},
    {"role": "assistant", "content": "<think>Well.</think>No."},
]


def write_model_and_data(folder):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "model")
    LlamaConfig(vocab_size=len(tokenizer)).save_pretrained(folder / "model")
    files = {
        "train.jsonl": json.dumps({"messages": MESSAGES, "system": "Be brief.", "label": True}),
        "test.jsonl": json.dumps({"prompt": "Two and two?", "completion": " Four."}),
        "LICENSE.txt": "Free to use.",
    }
    (folder / "data").mkdir()
    for name, text in files.items():
        (folder / "data" / name).write_text(text + "\n")
    return str(folder / "model"), str(folder / "data")
