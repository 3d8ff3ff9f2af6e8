import gc
import os

import pytest
import torch

from tiny_models import tiny_llama, token_rows, write_rows

# The tests compare with references that are computed on the CPU.
os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_finish():
    """Spare the collections that DeepSpeed asks for a walk over every imported library."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["DSTRAINER_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


@pytest.fixture(scope="session")
def language_job(tmp_path_factory):
    """The options of a tiny CausalLM on rows of unequal length."""
    folder = tmp_path_factory.mktemp("language-job")
    tiny_llama().save_pretrained(folder / "model")
    return {
        "task.model": folder / "model",
        "task.data": write_rows(folder / "train.jsonl", token_rows(20)),
        "task.val_data": write_rows(folder / "val.jsonl", token_rows(7, seed=1)),
        "task.pack": False,
    }


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """What `dstrainer demo-data` makes, with fewer clips and autoencoders that have learned nothing."""
    from dstrainer.demo.write_folder import write_demo

    write_demo(folder := tmp_path_factory.mktemp("demo"), (6, 3), vae_steps=0)
    return folder
