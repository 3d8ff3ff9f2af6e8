"""Decode a data set's tables, captions and lists."""

import io
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from bs4 import UnicodeDammit

from dstrainer.errors import UserError

logger = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
# What Excel and Notepad write in western Europe and the Americas.
_DEFAULT_LEGACY_ENCODING = "cp1252"
_MAX_CONSOLE_WARNINGS = 3

# Its own warning names no file.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


@dataclass
class TextReader:
    """Reads whole text files, in Unicode or in one legacy encoding."""

    # The encoding of the files that are not Unicode, if the user has stated it.
    encoding: str | None = None
    _warnings: int = 0

    def read(self, path: Path) -> str:
        """The file's text, with every line end as a line feed."""
        text, legacy = self._decode(path)
        if legacy and not self.encoding:
            self._warn(path, legacy)
        return io.StringIO(text, newline=None).read()

    def stated_encoding_of(self, path: Path) -> str | None:
        """For a reader that streams the file: the user's encoding, unless the file is Unicode."""
        return self._decode(path)[1] if self.encoding else None

    def _decode(self, path: Path) -> tuple[str, str | None]:
        """The text, and its encoding unless that is Unicode."""
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UserError(f"{path} is larger than {MAX_BYTES >> 30} GiB. Split it into several data sets.")
            content = path.read_bytes()
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        legacy = self.encoding or _DEFAULT_LEGACY_ENCODING
        decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), legacy])
        text = decoded.unicode_markup
        detected = decoded.original_encoding or ""
        if text == "":
            return "", None
        if text and not decoded.contains_replacement_characters:
            if detected.startswith("utf"):
                return text, None
            if detected == decoded.find_codec(legacy):
                return text, legacy
        raise UserError(
            f"{path} is neither Unicode nor {legacy}. State its encoding with --task.encoding, or save it as UTF-8."
        )

    def _warn(self, path: Path, encoding: str) -> None:
        self._warnings += 1
        logger.warning(
            "%s is not Unicode, and is read as %s. If it is not Western text, state its encoding, as in "
            "--task.encoding gbk.",
            path,
            encoding,
            extra={"file_only": self._warnings > _MAX_CONSOLE_WARNINGS},
        )
