import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import launching
from cases import RunLog, train_all, train_here
from dstrainer import Callback, UserError
from reference import mean_token_loss
from tiny_models import VOCABULARY, tiny_llama, token_rows, write_rows

SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
GATED = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": SMALL | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "n_positions": 64},
    "gpt_neox": SMALL | {"intermediate_size": 48},
    "gemma2": GATED | {"head_dim": 16},
    "mixtral": GATED | {"num_local_experts": 4},
}


@pytest.fixture(scope="module")
def architectures(language_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    for name, settings in ARCHITECTURES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
    options = language_job | {"max_steps": 2, "global_batch_size": 20, "micro_batch_size": 5, "optimizer.lr": 0.003}
    options |= {"precision": "fp32", "deepspeed": "zero3_offload"}
    cases = [options | {"task.model": folder / name, "output_dir": folder / f"{name}-run"} for name in ARCHITECTURES]
    train_all(2, cases, folder)
    return folder


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_loads_into_shards_and_its_export_loads_back(architectures, name):
    run, load = RunLog(architectures / f"{name}-run"), transformers.AutoModelForCausalLM.from_pretrained
    assert run.column("loss")[0] == pytest.approx(
        mean_token_loss(load(architectures / name), token_rows(20)).item(), abs=1e-5
    )
    final, report = load(run.folder / "final", output_loading_info=True)
    assert not any(report.values())
    assert run.column("val_loss") == pytest.approx([mean_token_loss(final, token_rows(7, seed=1)).item()], abs=1e-5)


def test_gradient_checkpointing_halves_the_saved_activations(tmp_path):
    class Weigh(Callback):
        def on_start(self, trainer):
            model, self.saved = trainer.networks["model"], {}
            self.weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
            self.hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, lambda tensor: tensor)
            self.hooks.__enter__()

        def pack(self, tensor):
            # Holding the storage keeps its address from being counted for two tensors.
            if (storage := tensor.untyped_storage()).data_ptr() not in self.weights:
                self.saved[storage.data_ptr()] = storage
            return tensor

        def on_end(self, trainer):
            self.hooks.__exit__()

    tiny_llama(num_hidden_layers=8).save_pretrained(tmp_path / "model")
    options = {"task.model": tmp_path / "model", "task.data": write_rows(tmp_path / "data.jsonl", token_rows(30))}
    options |= {"max_steps": 1, "global_batch_size": 1, "task.seq_len": 128, "precision": "fp32"}
    saved = {}
    for recompute in (False, True):
        train_here(
            options | {"gradient_checkpointing": recompute, "output_dir": tmp_path / str(recompute)}, weigh := Weigh()
        )
        saved[recompute] = sum(storage.nbytes() for storage in weigh.saved.values())
    print("saved activation bytes:", saved)
    assert 0 < saved[True] <= saved[False] / 2


def test_under_zero3_no_rank_holds_the_whole_model_while_loading(tmp_path):
    model = tiny_llama(hidden_size=512, intermediate_size=2048, num_hidden_layers=16)
    model.save_pretrained(tmp_path)
    whole = sum(parameter.nbytes for parameter in model.parameters())
    # A fixed threshold makes glibc return freed tensors, so that resident memory follows what is held.
    results = launching.run_ranks(
        3, [launching.SUPPORT / "loading_script.py", tmp_path], MALLOC_MMAP_THRESHOLD_="65536"
    )
    peaks = [int(result.stdout.split()[-1]) for result in results]
    assert all(0.3 * whole < peak < 0.6 * whole for peak in peaks), (peaks, whole)


def test_the_real_model_by_name_on_every_kind_of_row(tmp_path):
    chat = [{"role": "user", "content": "Capital of France?"}, {"role": "assistant", "content": "Paris."}]
    rows = [{"text": "Python is a language."}, {"messages": chat}, {"prompt": "2 + 2 =", "completion": " 4"}]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"task.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "task.revision": "main", "task.pack": False}
    options |= {"task.data": tmp_path / "rows.jsonl", "global_batch_size": 3, "micro_batch_size": 3, "max_steps": 2}
    train_here(options | {"precision": "fp32", "optimizer.lr": 1e-4, "output_dir": tmp_path / "run"})
    first, second = RunLog(tmp_path / "run").column("loss")
    assert second < 0.7 * first
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run" / "final").chat_template
    shutil.rmtree(tmp_path / "run")


@pytest.mark.parametrize("preset", ["zero2", "zero3"])
def test_a_model_with_missing_or_misshapen_weights_is_refused(language_job, tmp_path, preset):
    folder = shutil.copytree(language_job["task.model"], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    options = language_job | {"task.model": folder, "deepspeed": preset, "output_dir": tmp_path / "run"}
    for replacement in ({}, {"model.norm.weight": torch.ones(3)}):
        save_file(weights | replacement, folder / "model.safetensors")
        with pytest.raises(UserError, match=r"--task\.model(.|\n)*model\.norm\.weight"):
            train_here(options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task.model": "./absent"}, "--task.model ./absent is not a folder"),
        ({"task.seq_len": 500}, "has only 128 positions"),
        ({"task.data": "absent.jsonl"}, "--task.data.*absent.jsonl"),
        ({"task.lora.rank": 2, "task.lora.target_modules": ["q_proj", "qv_proj"]}, "no module named 'qv_proj'"),
        ({"task.lora.alpha": 2}, "need --task.lora.rank"),
        ({"task.val_data": None, "validation.every": 2}, "--task.val_data"),
    ],
)
def test_refusals(language_job, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_here(language_job | options | {"output_dir": tmp_path})
