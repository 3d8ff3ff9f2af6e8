"""Time the chat encoder on one core, beside the one that runs of earlier releases resume with.

    python benchmarks/chat_speed.py

SmolLM2's tokenizer, on chats made of the words of this project's docs. The rate is of the messages' own text.
"""

import os
import random
import time
from pathlib import Path
from typing import Any

from dstrainer.data.text.chat.encoder import ChatEncoder
from dstrainer.data.text.records import Chat
from dstrainer.data.text.v1.chat_template import ChatEncoderV1

MEGABYTES = 2
BATCH_CHARS = 262_144
REPEATS = 3


def make_chats(turns: int, more: dict[str, Any]) -> list[Chat]:
    words = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text().split()
    generator = random.Random(0)
    chats = []
    size = 0
    while size < MEGABYTES * 1e6:
        messages = []
        for _ in range(turns):
            messages.append({"role": "user", "content": " ".join(generator.choices(words, k=20))} | more)
            messages.append({"role": "assistant", "content": " ".join(generator.choices(words, k=60))} | more)
        chats.append(Chat(messages, None, list(range(1, 2 * turns, 2))))
        size += chars(chats[-1])
    return chats


def chars(chat: Chat) -> int:
    return sum(len(message["content"]) for message in chat.messages)


def megabytes_per_second(encoder: ChatEncoder | ChatEncoderV1, chats: list[Chat]) -> float:
    rows = min(512, BATCH_CHARS // chars(chats[0]))
    start = time.process_time()
    for first in range(0, len(chats), rows):
        encoder.encode(chats[first : first + rows])
    return sum(map(chars, chats)) / 1e6 / (time.process_time() - start)


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # With a further key, as with tools or reasoning, a chat is rendered turn by turn.
    for name, turns, more in [("1 turn", 1, {}), ("20 turns", 20, {}), ("20 turns, one by one", 20, {"id": 1})]:
        chats = make_chats(turns, more)
        for kind in (ChatEncoder, ChatEncoderV1):
            rate = max(megabytes_per_second(kind(tokenizer), chats) for _ in range(REPEATS))
            print(f"{name:22} {kind.__name__:14} {rate:.2f} MB per CPU second")


if __name__ == "__main__":
    main()
