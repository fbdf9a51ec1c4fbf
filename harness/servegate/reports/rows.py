"""One test as every text view sees it, whether it came from pytest, a junit file or a result."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from servegate.record.result import OWN, Outcome, Result
from servegate.record.verdict import Fault, Verdict
from servegate.registry import gate_of_kind
from servegate.reports.failure import explain
from servegate.reports.properties import ALWAYS, properties
from servegate.text import printable, shown

SHUTDOWN = "shutdown"
FOREIGN = "foreign"
"""The `kind` of a failed testcase that is not a cell's."""
UNSERVED = ("served", "false")
"""The property of a user's test that had no server, and so measured nothing."""
_UNKNOWN = "this servegate does not know the verdict"
LISTS = ("marks", "changed_settings", "attempts", "notes", "cell_notes", "changed", "steps", "step_changed")
_OF_THE_CELL = (*ALWAYS, "model", "backend", "node", "slurm_job", "started", "artifacts")
_OF_A_FAULT = ("cause", "evidence", "advice", "role", "node")


@dataclass(frozen=True)
class Row:
    """One test's junit properties: `row["cause"]` is one's text, and empty where there is none."""

    cell: str
    test: str
    verdict: Verdict
    facts: Mapping[str, str]
    detail: str = field(default="", compare=False)
    """The whole failure text, where the source had it."""
    names: tuple[str, str] | None = field(default=None, compare=False)
    """Its classname and name in pytest's junit file, if it is one of pytest's tests."""
    file_times: Sequence[str] = field(default=(), compare=False)
    """The times in its junit file, which date a test that has no `started`."""

    @classmethod
    def from_properties(
        cls, given: Mapping[str, str], detail: str = "", names: tuple[str, str] | None = None
    ) -> "Row":
        facts = dict.fromkeys(ALWAYS, "") | {
            printable(name, 100): printable(value, 8000, lines=name in LISTS) for name, value in given.items()
        }
        verdict, cause = read_verdict(facts["verdict"]), facts.get("cause", "")
        if verdict != facts["verdict"] and not cause.startswith(_UNKNOWN):
            facts["cause"] = ": ".join(filter(None, (f"{_UNKNOWN} {facts['verdict'][:60]}", cause)))
        return cls(facts["cell"], facts.get("test", ""), verdict, facts, detail, names)

    @classmethod
    def red_for(cls, cell: str, test: str, verdict: Verdict, cause: str, **facts: str) -> "Row":
        """For what left no outcome of its own."""
        own = {"cell": cell, "test": test, "verdict": verdict.value, "gate": "none", "cause": cause}
        return cls.from_properties(facts | own)

    def __getitem__(self, name: str) -> str:
        return self.facts.get(name, "")

    def items(self, name: str) -> list[str]:
        return self[name].splitlines()

    def figure(self, name: str) -> float | None:
        try:
            value = float(self[name])
        except ValueError:
            return None
        return value if math.isfinite(value) else None

    @property
    def red(self) -> bool:
        return self.verdict.red or bool(self[SHUTDOWN])


def complete(rows: Iterable[Row], planned: Sequence[str] = ()) -> list[Row]:
    """With a row of its own for each shutdown fault, and for each planned cell that has none."""
    whole = [each for row in rows for each in _split(row)]
    seen = {row.cell for row in whole}
    cause = "planned, but left no result"
    advice = "Its job never started, was cancelled or lost its node: read that job's log."
    for cell in dict.fromkeys(planned):
        if cell not in seen:
            repro = shlex.join(["servegate", "run", f"--cell={cell}"])
            whole.append(Row.red_for(cell, "", Verdict.CANCELLED, cause, advice=advice, repro=repro))
    return whole


def outcomes_of(result: Result, folder: Path | None = None) -> list[Outcome]:
    """The recorded outcomes, then a `cancelled` one for each planned test that has none."""
    done = {outcome.test for outcome in result.outcomes}
    how = "ended" if result.finished else "was killed, or is still going,"
    fault = Fault(verdict=Verdict.CANCELLED, cause=f"the run {how} before this test had a result")
    repro = shlex.join(["servegate", "repro", shown(folder) if folder else f"results/{result.cell}"])
    missing = [test for test in result.planned if test not in done]
    if not (missing or done or result.shutdown):
        missing = [""]
    cancelled = [Outcome(test=t, kind=OWN, verdict=fault.verdict, fault=fault, repro=repro) for t in missing]
    return result.outcomes + cancelled


def reported(result: Result, folder: Path | None = None) -> list[Outcome]:
    """One outcome for each row."""
    outcomes = _one_for_each_test(result, outcomes_of(result, folder))
    if stop := result.shutdown:
        repro = outcomes[-1].repro if outcomes else ""
        outcomes.append(Outcome(test=SHUTDOWN, kind=OWN, verdict=stop.verdict, fault=stop, repro=repro))
    return outcomes


def rows_of(result: Result, folder: Path | None = None) -> list[Row]:
    outcomes = reported(result, folder)
    result = result.model_copy(update={"shutdown": None})
    served = result.used.url or "start" in result.phases
    rows = []
    for outcome in outcomes:
        facts = properties(result, outcome, folder)
        if not served and outcome.kind == OWN and outcome.verdict is Verdict.PASSED:
            facts.append(UNSERVED)
        detail = explain(result, outcome, folder) if outcome.verdict.red else ""
        nodeid = result.nodeids.get(outcome.test) or shipped_nodeid(outcome.kind, result.cell, outcome.test)
        names = junit_names(nodeid or outcome.test) if nodeid or "::" in outcome.test else None
        rows.append(Row.from_properties(dict(facts), detail, names))
    return rows


def _one_for_each_test(result: Result, outcomes: list[Outcome]) -> list[Outcome]:
    """As in pytest's report: a measurement gets the verdict of the user's test that took it."""
    kept: list[Outcome] = []
    measured: dict[str | None, int] = {}
    for outcome in outcomes:
        nodeid = result.nodeids.get(outcome.test)
        if outcome.kind == OWN and nodeid and (at := measured.get(nodeid)) is not None:
            own = {"verdict": outcome.verdict, "fault": outcome.fault, "repro": outcome.repro}
            kept[at] = kept[at].model_copy(update=own)
            continue
        if outcome.kind != OWN and outcome.verdict is Verdict.PASSED:
            measured[nodeid] = len(kept)
        kept.append(outcome)
    return kept


def _split(row: Row) -> Iterator[Row]:
    if not row[SHUTDOWN]:
        yield row
        return
    own = {name: text for name, text in row.facts.items() if not name.startswith(SHUTDOWN)}
    yield replace(row, facts=own)
    facts = {name: row[name] for name in _OF_THE_CELL if row[name]}
    facts |= {name: text for name in _OF_A_FAULT if (text := row[f"{SHUTDOWN}_{name}"])}
    yield Row.from_properties(facts | {"test": SHUTDOWN, "verdict": row[SHUTDOWN], "gate": "none"})


def read_verdict(text: str) -> Verdict:
    """A verdict from a later release is red, as nothing here can vouch for it."""
    try:
        return Verdict(text)
    except ValueError:
        return Verdict.INVALID


def shipped_nodeid(kind: str, cell: str, test: str) -> str | None:
    return f"{gate.test}[{cell}-{test}]" if (gate := gate_of_kind(kind)) else None


def junit_names(nodeid: str) -> tuple[str, str]:
    """The classname and the name."""
    address, bracket, parameters = nodeid.partition("[")
    file, *parts = address.split("::")
    *classes, name = file.removesuffix(".py").replace("/", "."), *parts
    return ".".join(classes), f"{name}{bracket}{parameters}"
