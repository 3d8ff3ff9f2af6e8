"""Tiny models of real transformers classes, and data for them."""

import json
import random

import torch
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 97


def tiny_llama(seed=0, **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
    }
    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**settings | overrides))


def token_rows(count, seed=0):
    """Rows of unequal length that count upwards in steps of three, which a tiny model can learn."""
    rng = random.Random(seed)
    starts_and_lengths = [(rng.randrange(VOCABULARY), rng.randint(3, 14)) for _ in range(count)]
    return [[(start + 3 * index) % VOCABULARY for index in range(length)] for start, length in starts_and_lengths]


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path
