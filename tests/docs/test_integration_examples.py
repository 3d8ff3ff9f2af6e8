"""The examples in docs/integrations.md, as they stand, on a tiny model."""

import re

from safetensors.torch import load_file

from dstrainer.checkpoint.locate import open_source
from launching import CHECKOUT, run_ranks
from script_runs import word_tokenizer
from tiny_models import tiny_llama

# Stands in for a GPU, and gives each example a folder and a clean accelerate.
RUNNER = """
import os, sys
import script_runs
script_runs.start()
for folder in sys.argv[1:]:
    script_runs.forget_accelerate()
    os.chdir(folder)
    exec(open("example.py").read(), {})
"""


def test_each_example_trains_and_saves(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs" / "integrations.md").read_text(), re.DOTALL)
    model = tiny_llama().bfloat16()
    model.save_pretrained(tmp_path / "model")
    word_tokenizer().save_pretrained(tmp_path / "model")
    folders = [tmp_path / name for name in ("trainer", "trl", "plain")]
    for folder, example in zip(folders, examples, strict=True):
        folder.mkdir()
        example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "model"))
        # The tiny tokenizer's words.
        (folder / "example.py").write_text(example.replace("blue.", "w5").replace("green.", "w6"))
    (tmp_path / "runner.py").write_text(RUNNER)
    (output,) = run_ranks(1, [tmp_path / "runner.py", *folders])

    assert output.stdout.count("dstrainer: lean offload updates") == 3
    name = "model.layers.0.mlp.up_proj.weight"
    for folder in folders:
        source = open_source(folder / "out")
        assert source.step == 3 and source.tensors[f"model/{name}"].encoding == "host8"
        assert not source.read(f"model/{name}", 0, 4800).equal(model.state_dict()[name].float().flatten())
    for folder in folders[:2]:
        assert name in load_file(folder / "out" / "model.safetensors")
