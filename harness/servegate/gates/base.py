"""The one interface that every gate is behind. docs/extending.md walks through it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

from pydantic import JsonValue

from servegate import clock, registry
from servegate.backends.rules.rule import Rule
from servegate.catalog.builder import is_dict, is_spec
from servegate.catalog.cell import Cell
from servegate.catalog.names import PYTEST_MARKS, name_problem
from servegate.client.endpoint import Endpoint
from servegate.client.reply import Reply
from servegate.config.options import Options
from servegate.gates.baseline import Baseline, BaselineEntry
from servegate.gates.judgement import figure
from servegate.record.activity import Counters
from servegate.record.judgement import Judgement
from servegate.record.result import OWN, Allocation, Measurement, Outcome, Result
from servegate.record.verdict import NOT_APPLICABLE, Fault, FaultError, Verdict

if TYPE_CHECKING:
    from servegate.context import Context
    from servegate.node.gpus import Gpu
    from servegate.serving.supervisor import RoleProcess
    from servegate.serving.telemetry import Observation

M = TypeVar("M", bound=Measurement)

ANY_GATE = "gate_outcome"
"""The fixture of the gates that have none of their own."""
OWN_ORDER = 10
"""The place of a user's own tests among the gates."""
SECONDS_PER_TOKEN, PREFILL_TOK_S = 0.04, 8000
"""Round guesses for a case's `seconds`, which docs/ci.md states."""


@dataclass(frozen=True)
class Case:
    """One test of a cell."""

    gate_name: str
    """`OWN` for a user's own test."""
    name: str
    concurrency: int | None = None
    agentic: bool = False
    seconds: float = field(default=120, compare=False)
    """A round guess, for plans and for Slurm's time limit."""
    connections: int = field(default=0, compare=False)
    """The most that it holds open at once."""
    rate: float | None = None
    search: bool = False

    @property
    def gate(self) -> type[Gate[Any]] | None:
        return registry.gates().get(self.gate_name)

    @property
    def level(self) -> float | None:
        return self.rate or self.concurrency

    @property
    def kind(self) -> str:
        return self.gate.kind if self.gate else OWN

    @property
    def order(self) -> int:
        return self.gate.order if self.gate else OWN_ORDER

    @property
    def test(self) -> str:
        # Gates that know nothing of each other may be given the same names.
        added = self.gate and self.gate.fixture == ANY_GATE and self.name != self.gate_name
        name = f"{self.gate_name}-{self.name}" if added else self.name
        if self.rate or self.search:
            return f"{name}-search" if self.search else f"{name}-r{self.rate:g}"
        return name if self.concurrency is None else f"{name}-c{self.concurrency}"

    @property
    def markers(self) -> tuple[str, ...]:
        return (*([self.gate.marker] if self.gate else []), *["agentic"] * self.agentic)

    def outcome(self, verdict: Verdict, fault: Fault | None = None) -> Outcome:
        names = {"test": self.test, "kind": self.kind, "name": self.name, "concurrency": self.concurrency}
        return Outcome.model_validate(names | {"rate": self.rate, "verdict": verdict, "fault": fault})


@dataclass(frozen=True)
class Summary:
    """How reports show a gate's figures. In a template, `{name}` stands for the figure of that name."""

    title: str = ""
    """Of its table in the CI summary."""
    figure: str = ""
    """The one that every measurement has."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """Headings and templates."""
    lines: Sequence[Sequence[str]] = ()
    """For the terminal, each as the templates of its parts. By default one line, made of the columns."""
    noun: str = "test"
    details: Callable[[Mapping[str, float]], Iterable[str]] = lambda _: ()
    """More phrases, from a test's figures."""
    trends: Mapping[str, bool] = field(default_factory=dict)
    """The figures in which `report --history` looks for lasting steps, and whether higher is better."""


@dataclass(frozen=True)
class Service:
    """All that a gate sees of a server."""

    endpoint: Endpoint
    watch: Observation
    """The watchdog expects tokens for as long as the gate has this."""
    settings: Mapping[str, JsonValue]
    """As the engine reported them once ready."""
    counters: Callable[[], Counters]
    gpus: Sequence[Gpu]
    offload: Allocation | None
    forced_acceptance: float | None
    workers: Sequence[RoleProcess] = ()
    """Those behind the router, prefill's first, where servegate has started a cell with roles."""

    def complete(self, body: dict[str, JsonValue]) -> Reply:
        """One greedy generation: a chat where the body has `messages`. Raises `RequestError`."""
        from servegate.client.client import Client  # slow, and every catalog loads the gates

        return Client(self.endpoint).complete(body, self.watch)

    def pause(self, seconds: float) -> None:
        """Wait, as for counters to catch up. The watchdog does not take that time for a stall."""
        deadline = clock.monotonic() + seconds
        while (left := deadline - clock.monotonic()) > 0:
            self.watch.beat()
            self.watch.check()
            clock.sleep(min(left, 0.1))


class Runs(NamedTuple, Generic[M]):
    """One side of `servegate compare`."""

    folder: Path
    measurements: Sequence[M]
    """The latest first, then those of earlier runs that were set up the same."""


class Standing(NamedTuple):
    """One test's figure, for `servegate compare --best`."""

    value: float
    higher_is_better: bool
    workload: Mapping[str, JsonValue]
    """All that must be equal before two are ranked together."""
    load: str = ""
    """Given where only those at one load are alike."""
    objection: str = ""
    """Why it cannot win, even where it passed."""
    marks: Sequence[str] = ()


class Lead(NamedTuple):
    """Whether one test is ahead of another by more than noise, and the grounds."""

    clear: bool
    text: str


class Footnote(str):
    """A line of a comparison that is shown once, at the end."""


class Gate(ABC, Generic[M]):
    """The class declares a kind of test, and an instance measures and judges one case of it.

    Only `name`, `measure` and `judge` are required. Any method may raise `FaultError`.
    """

    name: ClassVar[str]
    kind: ClassVar[str]
    """Its key in a cell, in an outcome and in a baseline. Defaults to `name`."""
    marker: ClassVar[str]
    """Defaults to `kind`."""
    settings_type: ClassVar[Any] = bool
    """The type of that key in a cell: a `Spec`, a `dict[str, Spec]` of named tests, `bool`, or None."""
    measurement_type: ClassVar[type[Measurement] | None] = None
    """None stores no measurement."""
    baseline_type: ClassVar[type[BaselineEntry] | None] = None
    checks: ClassVar[tuple[str, ...]] = ()
    """All the names that `judge` looks for in its `checks`. A test may `require` only some."""
    summary: ClassVar[Summary] = Summary()
    rules: ClassVar[Sequence[Rule]] = ()
    fixture: ClassVar[str] = ANY_GATE
    test: ClassVar[str] = "tests/accuracy/test_added_gates.py::test_gate"
    """The shipped test that takes that fixture."""
    order: ClassVar[int] = 50
    timed: ClassVar[bool] = False
    """It measures speed: it has the node to itself, with telemetry, and a fault voids its figures."""
    at_start: ClassVar[bool] = False
    """It is part of each start, which its failure ends. It is a test only in a cell that has no other."""
    precondition: ClassVar[bool] = False
    """Other gates mean nothing if it fails. Where only those are selected, it is part of the start."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        # A nameless base class shares its key with its subclasses. Another gate does not.
        given = ChainMap(*(dict(vars(it)) for it in cls.__mro__ if it is cls or "name" not in vars(it)))
        cls.kind = given.get("kind", cls.name)
        cls.marker = given.get("marker", cls.kind)
        if name_problem(cls.name) or cls.kind in (*PYTEST_MARKS, *Outcome.model_fields, *dir(Outcome)):
            raise ValueError(f"a gate cannot be named {cls.name!r}; choose another name, of a-z, 0-9 and _")
        shape = cls.settings_type
        if not (shape in (None, bool) or is_spec(get_args(shape)[-1] if is_dict(shape) else shape)):
            raise TypeError("settings_type must be bool, a subclass of Spec, or a dict[str, ...] of one")

    def __init__(
        self, cell: Cell, case: Case, context: Context, baseline: Baseline | None, expected: Collection[str]
    ) -> None:
        self.cell = cell
        self.case = case
        self.context = context
        self.baseline = baseline
        self.expected = expected
        """The checks that all tests of the case are known to require."""
        settings = self.settings_of(cell)
        self.settings: Any = settings[case.name] if isinstance(settings, dict) else settings
        self.stored: Any = baseline.entries(self.kind).get(case.test) if baseline else None
        """The case's entry in the baseline, if it has one."""
        self.weights: Path | None = None
        """The model's folder, from `warm_up` on, where servegate has fetched it."""

    @classmethod
    def settings_of(cls, cell: Cell) -> Any:
        return getattr(cell, cls.kind, None)

    @classmethod
    def cases(cls, cell: Cell) -> Iterable[Case]:
        settings = cls.settings_of(cell)
        names = settings if isinstance(settings, dict) else [cls.name] if settings else []
        return (Case(cls.name, name, agentic=cell.agentic) for name in names)

    @abstractmethod
    def measure(self, service: Service) -> M:
        """Called again after a retry."""

    @abstractmethod
    def judge(self, measured: M, checks: Collection[str]) -> Judgement:
        """By these checks alone, and by whatever decides if the measurement can be trusted at all."""

    def so_far(self) -> M | None:
        """What `measure` had found when it ended, to keep where it raised."""
        return None

    def lacking_limit(self) -> str | None:
        """The key to set, if nothing but a baseline could fail the case. For `--cell-require-gate`."""
        return None

    def preflight(self) -> None:
        """What can be found wrong before anything large is fetched. `skipped` leaves out only this case."""

    def warm_up(self) -> None:
        """Start what can load while the server does."""

    def poll(self) -> None:
        """Raise, without waiting, if what `warm_up` started has failed."""

    def profile(self, service: Service) -> bool:
        """For `--cell-profile`, after a timed measurement. Whether the engine has written a trace."""
        return False

    def close(self) -> None:
        """Stop whatever was started. It may be called at any time, and again."""

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> Iterable[str]:
        """Lines for `servegate plan`."""
        return (f"{cls.kind:<8} {case.test}" for case in cases)

    @classmethod
    def properties(cls, outcome: Outcome) -> Mapping[str, str]:
        """Junit properties that are text. `summary` may show them as it does figures."""
        return {}

    @classmethod
    def check_inputs(cls, cell: Cell, case: Case, options: Options | None) -> str | None:
        """Says where the data comes from, for `doctor`. With no `options`, for `check`, it stays offline."""
        return None

    @classmethod
    def restored(cls, cell: Cell, cases: Sequence[Case], folder: Path) -> Cell:
        """For `servegate repro`: the cell, naming its files as they are now. `folder` holds the kept ones."""
        return cell

    @classmethod
    def compare(cls, test: str, before: Runs[M], after: Runs[M]) -> Iterator[str]:
        """Lines for `servegate compare`."""
        old, new = (side.measurements[0].figures() for side in (before, after))
        yield f"{test}:"
        for name, value in old.items():
            if value is not None and (now := new.get(name)) is not None:
                yield f"  {name}: {figure(value)} -> {figure(now)}"

    @classmethod
    def compare_with_baseline(cls, test: str, stored: Any, after: Runs[M]) -> Iterator[str]:
        """The same where A is the test's entry in a baseline. By default, A is the mean of its runs."""
        yield f"{test}:"
        for name, now in after.measurements[0].figures().items():
            if now is not None and (values := stored.values(name)):
                yield f"  {name}: {figure(fmean(values.values()))} -> {figure(now)}"

    @classmethod
    def standing(cls, metric: str, result: Result, outcome: Outcome) -> Standing | None:
        """None where the test cannot be ranked by the metric. By default, only a `score` can."""
        measured = outcome.measurement
        if metric != "score" or not measured or (value := measured.figures().get(metric)) is None:
            return None
        return Standing(value, True, {**measured.protocol, "questions": measured.figures().get("questions")})

    @classmethod
    def lead(cls, metric: str, first: Runs[M], second: Runs[M]) -> Lead | None:
        """For the leaders of `servegate compare --best`. None where these runs cannot tell."""
        return None


def not_applicable(why: str) -> FaultError:
    """Skips a case that cannot apply to its cell, under `--cell-strict` too."""
    return FaultError(Fault(verdict=Verdict.SKIPPED, cause=why, signature=NOT_APPLICABLE))


def all_cases(cell: Cell) -> list[Case]:
    """In the order in which they run. Gates that share a key take turns as its entries are written."""

    def place(case: Case) -> tuple[int, int]:
        names = getattr(cell, case.kind, None)
        return case.order, list(names).index(case.name) if isinstance(names, dict) else 0

    return sorted((case for gate in registry.gates().values() for case in gate.cases(cell)), key=place)


def cases_of(cell: Cell | None) -> list[Case]:
    """Those that are tests."""
    if cell is None:
        # What a broken cell meant to measure is unknown, so it answers to each gate's marker.
        return [Case(name, name) for name, gate in registry.gates().items() if gate.marker == name]
    cases = all_cases(cell)
    return [case for case in cases if case.gate and not case.gate.at_start] or cases
