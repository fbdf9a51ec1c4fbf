"""What the engine and the GPUs did during a measurement."""

from servegate.record import Record


class Counters(Record):
    """An engine's metrics under common names. None is "unavailable", never zero."""

    running: float | None = None
    waiting: float | None = None
    kv_use: float | None = None

    prompt_tokens: float | None = None
    output_tokens: float | None = None
    computed_tokens: float | None = None
    """Prefilled and decoded, counted at each step, where the two above move only as requests end."""
    prefix_hits: float | None = None
    prefix_queries: float | None = None
    offload_hits: float | None = None
    preemptions: float | None = None
    spec_steps: float | None = None
    spec_drafted: float | None = None
    spec_accepted: float | None = None
    """Draft tokens only, without each step's bonus token."""

    def since(self, earlier: "Counters") -> "Counters":
        """The growth of each counter. Gauges are left out, and so is a counter that was reset."""
        growth = {
            name: now - (getattr(earlier, name) or 0)
            for name, now in self
            if now is not None and name not in ("running", "waiting", "kv_use")
        }
        return Counters(**{name: value for name, value in growth.items() if value >= 0})

    @property
    def hit_rate(self) -> float | None:
        return _ratio(self.prefix_hits, self.prefix_queries)

    @property
    def acceptance_rate(self) -> float | None:
        return _ratio(self.spec_accepted, self.spec_drafted)

    @property
    def acceptance_length(self) -> float | None:
        accepted = _ratio(self.spec_accepted, self.spec_steps)
        return None if accepted is None else 1 + accepted


def _ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


class Timeline(Record):
    """Samples over a measurement: each series has one value for each of `seconds`."""

    seconds: list[float] = []
    series: dict[str, list[float | None]] = {}
    """`kv_use`, `running`, `waiting`, `hit_rate`, `preemptions`, `power_w`, `vram_gb`, `gpu_busy`."""


class Energy(Record):
    joules: float | None = None
    mean_power_w: float | None = None
    """Of all the cell's GPUs together."""
    problem: str | None = None
    """Why there is no figure."""


class Activity(Record):
    """The counters, the timeline and the energy of one measurement."""

    counters: Counters = Counters()
    """Growth over the measured window."""
    timeline: Timeline = Timeline()
    energy: Energy | None = None
