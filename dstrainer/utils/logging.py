"""Where log messages go."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_ROOT = logging.getLogger("dstrainer")


class _ConsoleHandler(logging.Handler):
    """Writes above the progress bar. A record with `file_only` is one that the bar shows in its own way."""

    def __init__(self, *, spare_stdout: bool) -> None:
        super().__init__()
        self._spare_stdout = spare_stdout

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        stream = sys.stderr if self._spare_stdout or record.levelno >= logging.WARNING else sys.stdout
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        try:
            tqdm.write(prefix + self.format(record), file=stream)
            stream.flush()
        except (OSError, UnicodeError):
            # A closed terminal, or one that cannot show a name, must not end a run.
            pass


class _FileHandler(logging.FileHandler):
    """A log file that drops lines in silence on a full disk, and leaves the report to the writes that matter."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    _ROOT.addHandler(handler)
    try:
        yield
    finally:
        _ROOT.removeHandler(handler)
        handler.close()


@contextmanager
def console_logging(*, speak: bool, spare_stdout: bool = False) -> Iterator[None]:
    """Print dstrainer's messages during the block.

    Without `speak`, only errors are printed, since ranks would all say the same. With `spare_stdout`, everything goes
    to stderr, for a command whose output is data.
    """
    previous_level = _ROOT.level
    previous_propagate = _ROOT.propagate
    _ROOT.setLevel(logging.INFO if speak else logging.ERROR)
    _ROOT.propagate = False
    try:
        with _attached(_ConsoleHandler(spare_stdout=spare_stdout)):
            yield
    finally:
        _ROOT.setLevel(previous_level)
        _ROOT.propagate = previous_propagate


@contextmanager
def file_logging(path: Path) -> Iterator[None]:
    """Append dstrainer's messages to `path` during the block, and the error that ends it, if one does."""
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace", delay=True)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    with _attached(handler):
        try:
            yield
        except Exception as error:
            _ROOT.error("The run ended with an error: %s", error, extra={"file_only": True})
            raise
