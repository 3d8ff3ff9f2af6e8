"""No code comes from the hub unless the user sets USE_HUB_KERNELS. The hub is a loopback server that notes requests."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import launching

pytest.importorskip("kernels", reason="Without it no library can fetch a kernel.")

ATTENTION_KERNEL = "kernels-community/flash-attn2"

# transformers maps RMSNorm to a hub kernel on CUDA. This does the same for the CPU.
TRAIN_AS_ON_CUDA = """
import sys
import kernels
from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

repository = kernels.LayerRepository("kernels-community/liger-kernels", layer_name="LigerRMSNorm", version=1)
get_kernel_mapping_transformers()["RMSNorm"] = {"cpu": repository}

from dstrainer.cli import main

sys.exit(main(sys.argv[1:]))
"""

# What a user's own task might do. Each route prints how it ended.
OTHER_ROUTES = """
import sys
{imports}
dstrainer.Trainer(None, None)
import kernels
from transformers import AutoConfig, AutoModelForCausalLM as Model

def from_config():
    Model.from_config(AutoConfig.from_pretrained(sys.argv[1]), attn_implementation="kernels-community/flash-attn2")

def from_pretrained():
    Model.from_pretrained(sys.argv[1], attn_implementation="kernels-community/flash-attn3")

def as_bitsandbytes_does():
    kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1)

for route in (from_config, from_pretrained, as_bitsandbytes_does):
    try:
        route()
    except Exception as error:
        print(route.__name__, "raised", error)
"""


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_error(404)

    do_HEAD = do_GET
    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def requests(monkeypatch, tmp_path):
    """The paths that the programs which a test starts have asked the hub for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        # An earlier test may have set it in this process.
        monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
        yield server.requests
        server.shutdown()


def train(program, job, out, **env):
    options = [f"--{name}={value}" for name, value in job.items()]
    command = [sys.executable, *program, "train", "--task=CausalLM", *options, f"--output_dir={out}", "--max_steps=1"]
    return launching.run(command, **env)


def with_hub_attention(job, folder):
    shutil.copytree(job["task.model"], folder)
    config = json.loads((folder / "config.json").read_text())
    config["attn_implementation"] = ATTENTION_KERNEL
    (folder / "config.json").write_text(json.dumps(config))
    return job | {"task.model": folder}


def test_a_local_model_trains_without_asking_the_hub(language_job, tmp_path, requests):
    result = train(["-c", TRAIN_AS_ON_CUDA], language_job, tmp_path / "run")
    assert requests == []
    assert result.returncode == 0, result.stdout


def test_a_config_that_names_a_hub_kernel_is_refused(language_job, tmp_path, requests):
    job = with_hub_attention(language_job, tmp_path / "model")
    result = train(["-m", "dstrainer"], job, tmp_path / "run")
    assert requests == []
    assert result.returncode == 2
    assert f"{ATTENTION_KERNEL} is code from the hub. Set USE_HUB_KERNELS=YES" in result.stdout
    assert "Traceback" not in result.stdout


def test_the_hub_is_asked_when_the_user_says_so(language_job, tmp_path, requests):
    job = with_hub_attention(language_job, tmp_path / "model")
    result = train(["-m", "dstrainer"], job, tmp_path / "run", USE_HUB_KERNELS="YES")
    assert any("kernels-community" in path for path in requests), result.stdout


@pytest.mark.parametrize("imports", ["dstrainer", "transformers.modeling_utils, dstrainer"])
def test_routes_that_ignore_the_variable_are_closed_in_any_order_of_imports(language_job, requests, imports):
    program = OTHER_ROUTES.format(imports=f"import {imports}")
    result = launching.run([sys.executable, "-c", program, language_job["task.model"]])
    assert requests == []
    assert result.stdout.count("Set USE_HUB_KERNELS=YES") == 3, result.stdout


def test_a_users_own_module_named_kernels_is_left_alone(tmp_path, requests):
    (tmp_path / "kernels.py").write_text("def get_kernel(size):\n    return [1] * size\n")
    program = "import dstrainer; dstrainer.Trainer(None, None); import kernels; print(kernels.get_kernel(2))"
    result = launching.run([sys.executable, "-c", program], cwd=tmp_path)
    assert result.stdout.endswith("[1, 1]\n")


def test_a_program_that_only_imports_dstrainer_keeps_its_kernels(requests):
    program = "import dstrainer.optim, kernels; kernels.get_kernel('kernels-community/activation', version=1)"
    launching.run([sys.executable, "-c", program])
    assert any("kernels-community" in path for path in requests)


def test_the_variable_travels_to_other_hosts():
    result = launching.run([sys.executable, "-m", "dstrainer.hostfile"], USE_HUB_KERNELS="YES")
    assert "export USE_HUB_KERNELS=YES" in result.stdout.splitlines()
