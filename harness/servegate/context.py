"""What a gate or a runtime is given of the run that it is part of."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from servegate.config.options import Options
from servegate.node import node_lock
from servegate.progress import Status
from servegate.record.masking import Masker
from servegate.record.result import Provenance


@dataclass(frozen=True)
class Context:
    """One for each cell."""

    options: Options
    folder: Path
    """The cell's artifacts."""
    status: Status
    note: Callable[[str], None]
    """Keeps a sentence with the cell's result."""
    used: Provenance
    """Where to record what was really used. It is for writing: nothing is decided by it."""
    overridden: Sequence[str]
    """The keys that `--cell-set` or `--cell-image` changed."""
    save: Callable[[], None]
    """Writes `result.json` as it stands."""
    secrets: list[str]
    masker: Masker

    @contextmanager
    def working(self, phase: str, subject: str = "") -> Iterator[None]:
        """A timed phase that loads the node, and so waits for another run's perf measurement."""
        status = self.status
        with status.phase(phase, subject), node_lock.shared(self.options.site, status.cell, status.progress):
            yield
