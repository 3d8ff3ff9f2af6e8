"""Load text data as the CausalLM task does, for the tests of reading, tokenising and caching."""

import functools
import itertools
import json
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dstrainer.data.text.loading import TextLoader
from dstrainer.data.text.options import TextSource

VOCAB_SIZE = 49152


@functools.cache
def smollm_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def loader(folder, tokenizer=None, *, pack=False, **overrides):
    settings = {"seq_len": 256, "packing": "cut" if pack else "none", "vocab_size": VOCAB_SIZE}
    settings |= {"cache_dir": folder / ".cache", "why_not_isolated": lambda: None}
    return TextLoader(tokenizer=tokenizer, **settings | overrides)


def load(path, tokenizer=None, **overrides):
    return loader(path.parent, tokenizer, **overrides).load_training([TextSource(path=str(path))])


def write_jsonl(folder, *rows, name="data.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def column(dataset, key="input_ids"):
    return [dataset[index][key].tolist() for index in range(len(dataset))]


def trained_runs(sample, tokenizer):
    """The text of each unbroken run of tokens that carry loss."""
    runs = itertools.groupby(sample["labels"].tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for trained, run in runs if trained]


@functools.cache
def spacing_tokenizer():
    """A small tokenizer that works as Llama 2's does: it adds a BOS token and a space before the text."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    special, alphabet = ["<unk>", "<s>", "</s>"], list(string.printable)
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["the answer is yes or no", "hello world"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>")
