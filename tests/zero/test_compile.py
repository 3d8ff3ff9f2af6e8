"""--compile trains to the losses of a run without it, with recomputation and the sliced loss."""

import pytest
import torch

from cases import RunLog, callback, train_all
from dstrainer import Callback
from dstrainer.models import chunked_loss
from videos import as_run, wan_options

EXACT = {"precision": "fp32", "optimizer.name": "adamw", "optimizer.lr": 0.003, "optimizer.eps": 1e-5, "max_steps": 2}


class Watch(Callback):
    """Has the loss sliced, and logs how many operators were compiled."""

    def on_start(self, trainer):
        chunked_loss.LOGITS_AT_ONCE = 300
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()

    def on_step_end(self, trainer, metrics):
        trainer.log({"compiled": torch._dynamo.utils.counters["stats"]["calls_captured"]})


@pytest.fixture(scope="module")
def jobs(language_job, demo):
    language = language_job | {"global_batch_size": 4, "micro_batch_size": 2}
    video = as_run("VideoFlow", wan_options(demo, text_length=8, val_data=None))
    # Tracing is what breaks, and takes a fraction of the time of generating code.
    traced = {"compile_backend": "aot_eager"}
    return {
        "language": language | {"task.val_data": None, "max_steps": 1, "global_batch_size": 2},
        "language-zero3": language | traced | {"deepspeed": "zero3_offload", "offload_activations": True},
        "lora": language | traced | {"task.lora.rank": 2, "gradient_checkpointing": False},
        "video": video | traced,
    }


@pytest.mark.parametrize(("ranks", "names"), [(1, ["language", "lora", "video"]), (2, ["language-zero3"])])
def test_the_losses_are_the_same(jobs, tmp_path, ranks, names):
    watched = EXACT | {"callbacks": [callback("test_compile.Watch")]}
    cases = [
        watched | jobs[name] | {"compile": compiled, "output_dir": tmp_path / f"{name}-{compiled}"}
        for name in names
        for compiled in (False, True)
    ]
    train_all(ranks, cases, tmp_path)
    for name in names:
        eager = RunLog(tmp_path / f"{name}-False")
        compiled = RunLog(tmp_path / f"{name}-True")
        assert compiled.column("compiled")[-1] > 20 and eager.column("compiled")[-1] == 0, name
        for column in ("loss", "grad_norm", "val_loss"):
            assert compiled.column(column) == pytest.approx(eager.column(column), rel=1e-4), (name, column)
