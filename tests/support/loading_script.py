"""Print by how much a rank's anonymous memory peaks while CausalLM loads a model under ZeRO-3."""

import re
import sys
import threading
from pathlib import Path

from dstrainer import TrainConfig
from dstrainer.distributed.host_group import HostGroup
from dstrainer.tasks import CausalLM
from dstrainer.zero import accelerator
from dstrainer.zero.build_networks import build_networks
from dstrainer.zero.config.resolve import resolve_settings
from tiny_models import tiny_llama


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def watch():
    while not loaded.wait(0.001):
        samples.append(anonymous_bytes())


accelerator.join_job()
settings = resolve_settings(TrainConfig(deepspeed="zero3", precision="fp32"), 3, [])
world = HostGroup()
# What the first model of a process imports is not the model's memory.
tiny_llama()
samples, loaded = [anonymous_bytes()], threading.Event()
threading.Thread(target=watch).start()
try:
    networks = build_networks(CausalLM(sys.argv[1], "unused"), settings, world)
finally:
    loaded.set()
print(max(*samples, anonymous_bytes()) - samples[0], flush=True)
