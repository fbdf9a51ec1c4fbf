"""What a point and its worker processes tell each other, over a private socket pair."""

import pickle
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from servegate.loadgen.prompts import RequestSpec
from servegate.loadgen.row import RequestRow

_LENGTH = struct.Struct("!Q")

CONNECT, GO = "connect", "go"


@dataclass(frozen=True)
class Target:
    url: str
    """Without `/v1`."""
    headers: dict[str, str] = field(repr=False)
    chat: bool
    token_ids: bool
    seed: int
    nonce: int


@dataclass(frozen=True)
class Batch:
    """A worker encodes a batch when it comes, opens connections on CONNECT and sends on GO."""

    target: Target
    asks: list[RequestSpec]
    lanes: int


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


@dataclass
class Report:
    """Sent several times a second, whatever happens."""

    rows: list[RequestRow] = field(default_factory=list)
    gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    tokens_arrived: bool = False
    done: bool = False
    """The last order has been carried out."""
    strain: ClientLoadStats | None = None


def pack(message: Batch | Report | str) -> bytes:
    data = pickle.dumps(message)
    return _LENGTH.pack(len(data)) + data


def unpack(buffer: bytearray) -> Iterator[object]:
    """Take the whole messages off the front of `buffer`."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            return
        message = pickle.loads(buffer[_LENGTH.size : end])
        del buffer[:end]
        yield message
