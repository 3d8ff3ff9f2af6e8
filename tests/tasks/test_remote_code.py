"""A model with code of its own, in a hub cache that the test makes."""

import json
import sys

import launching
from cases import RunLog, words
from tiny_models import tiny_llama, token_rows, write_rows

PINNED = "a" * 40
MAIN = "b" * 40
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_only_the_code_of_the_pinned_revision_runs(tmp_path):
    repository = tmp_path / "hf" / "hub" / "models--someone--own"
    for commit, code in {PINNED: CODE, MAIN: "raise SystemExit('the main branch has run')"}.items():
        folder = repository / "snapshots" / commit
        tiny_llama().save_pretrained(folder)
        (folder / "own.py").write_text(code)
        config = json.loads((folder / "config.json").read_text())
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN)
    options = {
        "task.model": "someone/own",
        "task.revision": PINNED,
        "task.trust_remote_code": True,
        "task.data": write_rows(tmp_path / "rows.jsonl", token_rows(8)),
        "task.pack": False,
        "max_steps": 1,
        "output_dir": tmp_path / "run",
    }
    command = [sys.executable, "-m", "dstrainer", "train", *words(options)]
    result = launching.run(command, HF_HOME=str(tmp_path / "hf"), HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout
    assert RunLog(tmp_path / "run").steps_with("loss") == [1]
