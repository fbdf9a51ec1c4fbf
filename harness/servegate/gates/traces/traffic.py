"""The state of a running replay, from the events that the tap logs."""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Tally:
    """Of one phase."""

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
    """Times are `time.time()`, as in AgentX's records."""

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
