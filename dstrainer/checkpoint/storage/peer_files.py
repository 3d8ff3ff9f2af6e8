"""Read a checkpoint's files from the disks of other ranks, over gloo."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from dstrainer.checkpoint.ranged_file import StoredFile
from dstrainer.distributed.host_group import HostGroup
from dstrainer.errors import TrainingError, UserError

# Messages of different tags do not meet, so a rank can serve in one thread while it asks in another.
_REQUEST, _COUNT, _CONTENT = 1, 2, 3
_STOP = -1
_MOST_BYTES = 1 << 24


class PeerFileServer:
    """One checkpoint's files, which all ranks know by their places in `names`."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder, self._names = folder, names
        self._numbers = {name: number for number, name in enumerate(names)}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Enter it on all ranks. A UserError or TrainingError within must be raised on all of them."""
        self._world = HostGroup()
        server = threading.Thread(target=self._serve, daemon=True)
        server.start()
        try:
            yield
        except (UserError, TrainingError):
            self._stop(server)
            raise
        self._stop(server)

    def fetch(self, holder: int, name: str, buffer: memoryview, position: int) -> int:
        request, count = torch.tensor([self._numbers[name], position, min(len(buffer), _MOST_BYTES)]), torch.tensor([0])
        dist.send(request, holder, self._world.group, _REQUEST)
        dist.recv(count, holder, self._world.group, _COUNT)
        if count < 0:
            raise OSError(-int(count), f"{os.strerror(-int(count))}, on the disk of rank {holder}")
        if count:
            dist.recv(
                torch.frombuffer(buffer, dtype=torch.uint8, count=int(count)), holder, self._world.group, _CONTENT
            )
        return int(count)

    def _serve(self) -> None:
        request, buffer = torch.tensor([0, 0, 0]), torch.empty(_MOST_BYTES, dtype=torch.uint8)
        while True:
            asker = dist.recv(request, None, self._world.group, _REQUEST)
            number, position, length = request.tolist()
            if number == _STOP:
                return
            try:
                with (self._folder / self._names[number]).open("rb", buffering=0) as file:
                    count = os.preadv(file.fileno(), [buffer[:length].numpy().data], position)
            except OSError as error:
                count = -(error.errno or errno.EIO)
            dist.send(torch.tensor([count]), asker, self._world.group, _COUNT)
            if count > 0:
                dist.send(buffer[:count], asker, self._world.group, _CONTENT)

    def _stop(self, server: threading.Thread) -> None:
        world = self._world
        world.barrier()
        # gloo cannot send to itself.
        dist.send(torch.tensor([_STOP, 0, 0]), (world.rank + 1) % world.size, world.group, _REQUEST)
        server.join()
        world.barrier()
        world.close()


@dataclass
class PeerFile(StoredFile):
    server: PeerFileServer
    holder: int
    name: str
    known_size: int

    def _size(self) -> int:
        return self.known_size

    def _read_some(self, buffer: memoryview, position: int) -> int:
        return self.server.fetch(self.holder, self.name, buffer, position)
