"""Copies a server's output to its log, without secrets.

For the process runtime this file runs as a script, so that the log outlives pytest. It needs only the
standard library.
"""

import json
import os
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

SECRETS = "SERVEGATE_REDACT"
MASK = b"***"


def redacted(chunks: Iterable[bytes], secrets: Sequence[str]) -> Iterator[bytes]:
    values = sorted(
        (each.encode(errors="surrogateescape") for each in secrets if each), key=len, reverse=True
    )
    held = b""
    for chunk in chunks:
        data = held + chunk
        for value in values:
            data = data.replace(value, MASK)
        # The end may be the first half of a secret whose second half is in the next chunk.
        undecided = max(
            (size for value in values for size in range(1, len(value)) if data.endswith(value[:size])),
            default=0,
        )
        held = data[len(data) - undecided :]
        yield data[: len(data) - undecided]
    yield held


def pump(chunks: Iterable[bytes], log: Path, secrets: Sequence[str]) -> None:
    with log.open("ab") as file:
        for data in redacted(chunks, secrets):
            file.write(data)
            file.flush()


if __name__ == "__main__":
    # Slurm signals every process of a job, and the server still has its last lines to write.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        pump(iter(lambda: os.read(0, 1 << 20), b""), Path(sys.argv[1]), json.loads(os.environ[SECRETS]))
    except OSError as error:
        sys.exit(error.errno)
