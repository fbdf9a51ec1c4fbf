"""Reads what a replay writes: the tap's events while it runs, and AgentX's records afterwards."""

import json
from array import array
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from servegate.diagnosis.log import clip
from servegate.loadgen.messages import RequestRow

_SHORT_PERCENT = -5


@dataclass
class Tally:
    """The requests of one phase."""

    sent: int = 0
    done: int = 0
    failed: int = 0
    overflows: int = 0
    first_error: str = ""

    @property
    def ended(self) -> int:
        return self.done + self.failed + self.overflows

    @property
    def waiting(self) -> int:
        """Sent and unanswered. After the phase's end, those that AgentX gave up on."""
        return max(0, self.sent - self.ended)


@dataclass
class Traffic:
    """A running replay, from the tap's events. Times are `time.time()`, as in AgentX's records."""

    warmup: Tally = field(default_factory=Tally)
    profiled: Tally = field(default_factory=Tally)
    warm: bool = False
    began: float | None = None
    ended: float | None = None
    last_tokens: float = 0
    _offset: int = 0

    @property
    def waiting(self) -> bool:
        """Whether the server owes a reply. Otherwise AgentX is building, thinking or exporting."""
        return self.ended is None and (self.profiled if self.warm else self.warmup).waiting > 0

    def follow(self, events: Path) -> bool:
        """Take in the new events. True if tokens have arrived."""
        try:
            with events.open("rb") as file:
                file.seek(self._offset)
                whole, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return False
        self._offset += len(whole) + len(newline)
        before = self.last_tokens
        for line in whole.splitlines():
            self._take(**json.loads(line))
        return self.last_tokens > before

    def _take(self, event: str, time: float, error: str = "") -> None:
        tally = self.profiled if self.warm else self.warmup
        match event:
            case "warm":
                self.warm = True
            case "begin":
                self.began = time
            case "end":
                self.ended = time
            case "sent":
                tally.sent += 1
            case "tokens":
                self.last_tokens = time
            case "done":
                tally.done += 1
                self.last_tokens = time
            case "overflow":
                tally.overflows += 1
            case "failed":
                tally.failed += 1
                tally.first_error = tally.first_error or error


class _Metadata(BaseModel):
    benchmark_phase: str
    request_start_ns: int
    request_end_ns: int
    was_cancelled: bool = False
    conversation_id: str | None = None
    x_correlation_id: str | None = None


class _Value(BaseModel):
    value: float | list[float] | None = None


class _Error(BaseModel):
    code: int | None = None
    type: str | None = None
    message: str = ""


class _Record(BaseModel):
    metadata: _Metadata
    metrics: dict[str, _Value] = {}
    error: _Error | None = None

    def number(self, name: str) -> float | None:
        value = self.metrics.get(name, _Value()).value
        return None if isinstance(value, list) else value

    @property
    def gaps_ms(self) -> list[float]:
        value = self.metrics.get("inter_chunk_latency", _Value()).value
        return value if isinstance(value, list) else []


@dataclass
class Records:
    """What AgentX wrote of its profiled requests."""

    rows: list[RequestRow] = field(default_factory=list)
    gaps_ms: "array[float]" = field(default_factory=lambda: array("f"))
    short: int = 0
    """Replies that fell well short of the recorded length."""
    damaged: int = 0
    summarized: bool = False
    theoretical_hit_rate: float | None = None
    objections: list[str] = field(default_factory=list)
    """AgentX's own reasons to call the run invalid."""
    plays: dict[str, set[str | None]] = field(default_factory=dict)
    """By trace, the warm-up's included."""


def read_records(artifacts: Path) -> Records:
    records = Records()
    if (export := artifacts / "profile_export.jsonl").exists():
        with export.open("rb") as lines:
            for line in filter(bytes.strip, lines):
                try:
                    _add(_Record.model_validate_json(line), records)
                except ValidationError:
                    records.damaged += 1
    try:
        summary = json.loads((artifacts / "profile_export_aiperf.json").read_bytes())
    except (OSError, ValueError):
        return records
    records.summarized = True
    if (percent := summary.get("theoretical_prefix_cache_hit", {}).get("avg")) is not None:
        records.theoretical_hit_rate = percent / 100
    reasons = summary.get("metadata", {}).get("submission_invalid_reasons", [])
    records.objections = [reason for reason in reasons if reason != "unsafe_override"]
    return records


def _add(record: _Record, records: Records) -> None:
    metadata = record.metadata
    # A subagent's conversation is named <trace>::<agent>.
    if (trace := metadata.conversation_id) and "::" not in trace:
        records.plays.setdefault(trace, set()).add(metadata.x_correlation_id)
    if metadata.benchmark_phase != "profiling" or metadata.was_cancelled:
        return
    start, end = metadata.request_start_ns, metadata.request_end_ns
    e2e_ms = record.number("request_latency") or (end - start) / 1e6
    row = RequestRow(index=len(records.rows), started=start / 1e9, e2e_ms=e2e_ms)
    records.rows.append(row)
    inputs, outputs = record.number("input_sequence_length"), record.number("output_sequence_length")
    if record.error:
        row.error = clip(f"{record.error.code or record.error.type}: {record.error.message}")
    elif inputs is None or outputs is None:
        row.error = "the reply gave no token counts in `usage`"
    else:
        row.ttft_ms = record.number("time_to_first_token")
        row.input_tokens, row.output_tokens = int(inputs), int(outputs)
        row.chunks = len(record.gaps_ms) + 1
        records.gaps_ms.extend(record.gaps_ms)
        records.short += (record.number("osl_mismatch_diff_pct") or 0) < _SHORT_PERCENT
