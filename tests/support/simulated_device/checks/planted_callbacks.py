"""A missing sync inside a training run, and its corrected twin."""

import torch

from dstrainer import Callback


class UploadsSafely(Callback):
    def on_step_end(self, trainer, metrics):
        staging = torch.ones(8, pin_memory=True)
        self.uploaded = staging.to("sim", non_blocking=True)
        self.wait_for_upload()
        staging.zero_()
        torch.accelerator.synchronize()

    def wait_for_upload(self):
        torch.accelerator.current_stream().synchronize()


class ReusesItsBufferTooEarly(UploadsSafely):
    def wait_for_upload(self):
        pass
