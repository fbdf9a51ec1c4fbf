"""What a point and its worker processes tell each other."""

from array import array
from dataclasses import dataclass, field

from servegate.loadgen.prompts import RequestSpec, Target

CONNECT, STOP = "connect", "stop"
ABANDONED = "abandoned: the load was stopped before the reply had ended"


@dataclass(frozen=True)
class Batch:
    """A worker encodes a batch when it comes, opens connections on CONNECT and sends on `Go`."""

    target: Target
    specs: list[RequestSpec]
    concurrency: int
    due: list[float] | None = None
    """For each request, in rising order, the seconds after `Go`. `concurrency` is then only a cap."""


@dataclass(frozen=True)
class Go:
    at: float
    """What `due` counts from, on the monotonic clock."""


@dataclass(slots=True)
class RequestRow:
    """One request, as it went. The fields are the keys of a line of requests.jsonl."""

    started: float
    """Seconds, on any clock that all rows of a point share. At a rate: when it was due."""
    e2e_ms: float
    """Until the last token, or until the request failed."""
    ttft_ms: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    """Both as the server's `usage` gave them."""
    error: str | None = None
    index: int = 0
    asked_input: int | None = None
    asked_output: int | None = None
    chunks: int | None = None
    """Events that carried text."""
    opening_tokens: int | None = None
    """An estimate of how many tokens came together with the first."""
    finish_reason: str | None = None
    connect_ms: float | None = None
    """Only where a connection was opened for this request."""
    ttft_doubt_ms: float = 0
    """How late the client may have been in timing the first token, and at a rate in sending."""
    e2e_doubt_ms: float = 0
    """How late it may have been in timing the last, plus how late it was in sending."""
    queued_ms: float | None = None
    """Only at a rate: how long after `started` it was sent."""
    abandoned: bool = False
    """The client hung up on it, at an overload or because it had seen enough. `error` says so."""

    @property
    def failed(self) -> bool:
        return self.error is not None and not self.abandoned

    @property
    def ended(self) -> float:
        return self.started + self.e2e_ms / 1000

    @property
    def tpot_ms(self) -> float | None:
        """Unknown for a reply that came in one piece."""
        if self.ttft_ms is None or self.output_tokens < 2 or self.chunks == 1 or self.e2e_ms <= self.ttft_ms:
            return None
        return (self.e2e_ms - self.ttft_ms) / (self.output_tokens - 1)


@dataclass(frozen=True)
class ClientLoadStats:
    """A worker's readings of itself over one batch."""

    seconds: float
    cpu: float
    """The share of one core that it used."""
    mean_lag_ms: float
    max_lag_ms: float
    lost_seconds: float
    """The sum of the lags that are more than the scheduler's usual jitter."""
    frozen_seconds: float
    """The sum of the lags in which it cannot have been running at all."""
    kernel_stamps: bool = True
    """The kernel timed the replies' arrival, not the worker."""


@dataclass
class BatchResult:
    rows: list[RequestRow] = field(default_factory=list)
    gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    load_stats: list[ClientLoadStats] = field(default_factory=list)
    overloaded: bool = False
    """A request fell due while as many were in flight as the cap allows, which ended the batch."""


@dataclass
class Report(BatchResult):
    """What is new since a worker's last one. Sent several times a second, whatever happens."""

    alive: bool = False
    """Tokens arrived, or none was owed."""
    done: bool = False
    """The last command has been carried out."""
