"""The part of a frame that lip sync redraws: a box, or the black of an image."""

from pathlib import Path

import torch
from torch import Tensor

from dstrainer.data.video.decode import Media, read_frames
from dstrainer.data.video.probe_cache import probe_file
from dstrainer.errors import UnreadableSample, UserError, require
from dstrainer.tasks.distill.options import LipSync

_OPTION = "task.lip_sync.mask_image"


class MouthMask:
    """`key` tells it from other masks, in the latent cache."""

    def __init__(self, options: LipSync) -> None:
        self._box = tuple(options.mask)
        self._image = None
        self._by_size: dict[tuple[int, int], Tensor] = {}
        self.key: object = self._box
        if not options.mask_image:
            return
        path = str(Path(options.mask_image).expanduser().absolute())
        require(Media(path).is_image, _OPTION, options.mask_image, "an image, such as a .png")
        try:
            self._image = probe_file(path)
            is_empty = not self.at(self._image.info.height, self._image.info.width).any()
        except UnreadableSample as error:
            # As it is, it would count against one clip after another.
            raise UserError(f"--{_OPTION}: {error} Give a black and white image.") from None
        if is_empty:
            raise UserError(f"--{_OPTION} {path} has no black, so nothing would be redrawn. Paint the mouth black.")
        self.key = self._image.digest

    def at(self, height: int, width: int) -> Tensor:
        """True where a frame of this size is to be redrawn."""
        if (height, width) not in self._by_size:
            self._by_size[height, width] = self._draw(height, width)
        return self._by_size[height, width]

    def _draw(self, height: int, width: int) -> Tensor:
        if self._image:
            (picture,) = read_frames(Media(self._image.path), self._image.info, [0], (height, width))
            return torch.from_numpy(picture.mean(2) < 127.5)
        left, top, right, bottom = self._box
        mask = torch.zeros(height, width, dtype=torch.bool, device="cpu")
        mask[round(top * height) : round(bottom * height), round(left * width) : round(right * width)] = True
        return mask
