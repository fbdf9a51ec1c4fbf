"""Disk space that is held back, so that a verdict can still be written after a log has filled the disk."""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

_BYTES = 4 << 20


class DiskReserve:
    """Its file has no name, so a run that is killed leaves nothing behind."""

    def __init__(self) -> None:
        self._held = ExitStack()

    def take(self, folder: Path) -> None:
        with suppress(OSError):
            file = self._held.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, _BYTES)

    def release(self) -> None:
        with suppress(OSError):
            self._held.close()
