"""The one interface that every engine is behind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import JsonValue

from servegate.backends.launch import Checkpoint, Command, ForcedAcceptance, Launch, Placement
from servegate.catalog.cell import Cell
from servegate.client.endpoint import Dialect
from servegate.record.activity import Counters
from servegate.record.result import Allocation

if TYPE_CHECKING:
    from servegate.backends.disaggregation import Disaggregation
    from servegate.backends.rules.rule import Rule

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


@dataclass(frozen=True)
class KvMemory:
    """What is known of the memory in which a running server keeps KV."""

    host: Allocation | None
    pool: int | None
    """The tokens that the GPUs hold."""
    vram_bytes: int
    log: str
    metrics: str | None


@dataclass(frozen=True)
class Loaders:
    """The functions with which an engine reads a checkpoint, by their names in its releases, newest first.

    Each takes a folder and `trust_remote_code`. Where an image has none of them, transformers stands in.
    """

    config: tuple[str, ...] = ()
    tokenizer: tuple[str, ...] = ()


class Backend(ABC):
    """An engine: how it is started, and how its metrics and settings are read."""

    dialect = Dialect()
    loaders: Loaders | None = None
    """None where it is not known what the server loads."""
    argparse = False
    """Its command line is read by argparse."""
    plain_flags = False
    """The general rules on flags hold for it: none twice, no `"false"` in quotes, JSON that parses."""
    rules: "Sequence[Rule]" = ()
    """More that its cells are held to."""
    weights_on_gpu = False
    """It keeps all of the weights on the GPUs unless it is told otherwise."""
    balances_vram = False
    """It refuses to start on GPUs whose free memory differs much."""
    admin_key_env: str | None = None
    """The variable that sets the key without which the engine refuses its profiler's routes."""
    disaggregation: "Disaggregation | None" = None
    """How it splits prefill from decode. Without this, its cells can have no `roles`."""

    @abstractmethod
    def command(self, cell: Cell, placement: Placement) -> Command:
        """The launch before it is rendered, with whatever in the cell stands against it."""

    def launch(self, cell: Cell, placement: Placement) -> Launch:
        """The processes that serve the cell, offload tier and forced acceptance included."""
        return self.command(cell, placement).launch()

    def stops_at_parser(self, cell: Cell) -> bool:
        """Whether a rehearsal can stop the command once it has read its flags."""
        return self.argparse

    def served_name(self, cell: Cell, placement: Placement) -> str:
        """What a request's `model` must be."""
        return cell.model.repo

    def checkpoints(self, cell: Cell) -> tuple[Checkpoint, ...]:
        """The weights to fetch: the model's first, then its drafts."""
        return (Checkpoint(cell.model.repo, cell.model.revision),)

    def requested(self, cell: Cell) -> Requested:
        return Requested()

    def admin_key(self, cell: Cell) -> str | None:
        """The key that the cell itself gives the engine."""
        return None

    def overshoot(self, cell: Cell) -> int:
        """How many tokens past `max_tokens` a healthy reply may run, as its last step is sent whole."""
        return 0

    def forced(self, command: Command) -> ForcedAcceptance | None:
        """Where the command fakes the acceptance of draft tokens, if it does."""
        return None

    def counters(self, cell: Cell, fetch: Fetch) -> Counters:
        return Counters()

    def tier_tokens(self, cell: Cell, memory: KvMemory) -> int:
        """What the host tier is sure to hold, so 0 where nothing is known."""
        return 0

    def effective(self, fetch: Fetch, log: str) -> dict[str, JsonValue]:
        """The settings in force, under `Requested`'s names, with `kv_pool_tokens` and `version`.

        `log` is what the server wrote while it started. What cannot be told is absent.
        """
        return {}
