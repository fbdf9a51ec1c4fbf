"""The one interface that every engine is behind."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import JsonValue

from servegate.backends.command import Command, Forced
from servegate.backends.dialect import Dialect
from servegate.backends.launch import Checkpoint, Launch, Placement
from servegate.catalog.cell import Cell
from servegate.record.activity import Counters

Fetch = Callable[[str], str | None]
"""GET a route of the server: the body, or None where it does not answer with 200."""


@dataclass(frozen=True)
class Requested:
    """A cell's flags under common names. None leaves the choice to the engine."""

    memory_fraction: float | None = None
    context_length: int | None = None
    block_size: int | None = None
    prefix_caching: bool | None = None
    kv_dtype: str | None = None
    max_running: int | None = None
    draft_length: int | None = None
    reasoning_parser: bool = False
    tool_parser: bool = False


class Backend(ABC):
    dialect = Dialect()

    @abstractmethod
    def command(self, cell: Cell, placement: Placement) -> Command:
        """The launch before it is rendered, with whatever in the cell stands against it."""

    def launch(self, cell: Cell, placement: Placement) -> Launch:
        """The commands that serve the cell, offload tier and forced acceptance included."""
        return self.command(cell, placement).launch()

    def served_name(self, cell: Cell, placement: Placement) -> str:
        """What a request's `model` must be."""
        return cell.model.repo

    def checkpoints(self, cell: Cell) -> tuple[Checkpoint, ...]:
        """The weights to fetch: the model's first, then its drafts."""
        return (Checkpoint(cell.model.repo, cell.model.revision),)

    def requested(self, cell: Cell) -> Requested:
        return Requested()

    def overshoot(self, cell: Cell) -> int:
        """How many tokens past `max_tokens` a healthy reply may run, as its last step is sent whole."""
        return 0

    def forced(self, command: Command) -> Forced | None:
        """Where the command fakes the acceptance of draft tokens, if it does."""
        return None

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        return Counters()

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        """The settings in force, under `Requested`'s names, with `kv_pool_tokens` and `version`.

        `log` is what the server wrote while it started. What cannot be told is absent.
        """
        return {}
