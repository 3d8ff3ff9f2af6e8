"""A callback that fails on all ranks while the last rank's update is still under way."""

import time
from functools import partial

from dstrainer import Callback, UserError
from dstrainer.training.checkpointing import checkpointer


class FailsMeanwhile(Callback):
    def on_step_end(self, trainer, metrics):
        checkpointer._AFTER_ERROR_TIMEOUT_SECONDS = 1.0
        if trainer.rank == 1:
            trainer._run.updater.overlap.worker.submit("update", partial(time.sleep, 1.5))
        raise UserError("a callback has failed")
