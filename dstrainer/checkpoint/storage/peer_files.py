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
_REQUEST = 1
_COUNT = 2
_CONTENT = 3
# In place of a file's number, it ends the serving thread.
_STOP = -1
_MAX_READ_BYTES = 1 << 24


class PeerFileServer:
    """Serves one checkpoint's files to the other ranks, and fetches theirs.

    A request is a file's number in `names`, a position and a length. The reply is a count, which is minus the errno
    after a failure, and then that many bytes.
    """

    def __init__(self, folder: Path, names: list[str]) -> None:
        self._folder = folder
        self._names = names
        self._numbers = {name: number for number, name in enumerate(names)}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer requests in a thread during the block.

        All ranks must enter it, and a UserError or TrainingError within it must be raised on all of them.
        """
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
        """Read from the disk of rank `holder` into the start of the buffer. Return the number of bytes."""
        group = self._world.group
        request = torch.tensor([self._numbers[name], position, min(len(buffer), _MAX_READ_BYTES)])
        reply = torch.tensor([0])
        dist.send(request, holder, group, _REQUEST)
        dist.recv(reply, holder, group, _COUNT)
        count = int(reply)
        if count < 0:
            raise OSError(-count, f"{os.strerror(-count)}, on the disk of rank {holder}")
        if count:
            content = torch.frombuffer(buffer, dtype=torch.uint8, count=count)
            dist.recv(content, holder, group, _CONTENT)
        return count

    def _serve(self) -> None:
        request = torch.tensor([0, 0, 0])
        buffer = torch.empty(_MAX_READ_BYTES, dtype=torch.uint8)
        while True:
            client = dist.recv(request, None, self._world.group, _REQUEST)
            number, position, length = request.tolist()
            if number == _STOP:
                return
            try:
                with (self._folder / self._names[number]).open("rb", buffering=0) as file:
                    count = os.preadv(file.fileno(), [buffer[:length].numpy().data], position)
            except OSError as error:
                count = -(error.errno or errno.EIO)
            dist.send(torch.tensor([count]), client, self._world.group, _COUNT)
            if count > 0:
                dist.send(buffer[:count], client, self._world.group, _CONTENT)

    def _stop(self, server: threading.Thread) -> None:
        world = self._world
        world.barrier()
        # Each rank stops the next one's thread, since gloo cannot send to itself.
        dist.send(torch.tensor([_STOP, 0, 0]), (world.rank + 1) % world.size, world.group, _REQUEST)
        server.join()
        world.barrier()
        world.close()


@dataclass
class PeerFile(StoredFile):
    """A file on the disk of rank `holder`. It can be read only while `server` is serving."""

    server: PeerFileServer
    holder: int
    name: str
    known_size: int

    def _size(self) -> int:
        return self.known_size

    def _read_some(self, buffer: memoryview, position: int) -> int:
        return self.server.fetch(self.holder, self.name, buffer, position)
