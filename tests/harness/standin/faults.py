"""The faults that end the process."""

import sys
from pathlib import Path

from standin.journal import log

MB = 1 << 20
OOM_LIMIT_MB = 2000
NOISE = b"noise \xff\xfe\xc3\x28 \x00\x01\x08\x0b \x1b[31mred\x1b[0m ]]> <&> \r".ljust(255, b".") + b"\n"


def is_first_start(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def announce(settings):
    if settings.fault_line:
        log(settings.fault_line)


def die(settings, journal):
    if settings.fault == "flood":
        megabyte = NOISE * (MB // len(NOISE))
        whole, part = divmod(int(settings.flood_mb * MB), MB)
        for _ in range(whole):
            sys.stdout.buffer.write(megabyte)
        sys.stdout.buffer.write(megabyte[:part] + b"\n")
        sys.stdout.buffer.flush()
    announce(settings)
    if settings.fault == "oom":
        hoard = [b"x" * MB for _ in range(OOM_LIMIT_MB)]
        log(f"stand-in: nothing killed it at {len(hoard)} MB")
    journal.exit(1)
