"""One test as every text view sees it, whether it came from pytest, a junit file or a result."""

import math
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from xml.etree import ElementTree

from servegate.errors import InputError
from servegate.record.result import OWN, Outcome, Result
from servegate.record.verdict import Fault, Verdict
from servegate.registry import gate_of_kind, gates
from servegate.reports.failure import explain
from servegate.reports.properties import ALWAYS, properties
from servegate.text import printable, shown

SHUTDOWN = "shutdown"
FOREIGN = "foreign"
"""The `kind` of a failed testcase that is not a cell's."""
UNSERVED = ("served", "false")
"""The property of a user's test that had no server, and so measured nothing."""
_UNKNOWN = "this servegate does not know the verdict"
_LISTS = ("marks", "changed_settings", "attempts", "notes", "cell_notes")
_OF_THE_CELL = (*ALWAYS, "model", "backend", "node", "slurm_job", "started", "artifacts")


@dataclass(frozen=True)
class Row:
    """`row["cause"]` is a property's text, and empty where there is none."""

    cell: str
    test: str
    verdict: Verdict
    facts: Mapping[str, str]
    detail: str = field(default="", compare=False)
    """The whole failure text, where the source had it."""
    names: tuple[str, str] | None = field(default=None, compare=False)
    """Its classname and name in pytest's junit file, if it is one of pytest's tests."""

    @classmethod
    def from_properties(
        cls, given: Mapping[str, str], detail: str = "", names: tuple[str, str] | None = None
    ) -> "Row":
        facts = dict.fromkeys(ALWAYS, "") | {
            printable(name, 100): printable(value, 8000, lines=name in _LISTS)
            for name, value in given.items()
        }
        verdict, cause = _verdict(facts["verdict"]), facts.get("cause", "")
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
    return [
        *result.outcomes,
        *(Outcome(test=test, kind=OWN, verdict=fault.verdict, fault=fault, repro=repro) for test in missing),
    ]


def rows_of(result: Result, folder: Path | None = None) -> list[Row]:
    outcomes = _one_for_each_test(result, outcomes_of(result, folder))
    if stop := result.shutdown:
        repro = outcomes[-1].repro if outcomes else ""
        outcomes.append(Outcome(test=SHUTDOWN, kind=OWN, verdict=stop.verdict, fault=stop, repro=repro))
    result = result.model_copy(update={"shutdown": None})
    unserved = [] if result.used.url or "start" in result.phases else [UNSERVED]
    return [
        Row.from_properties(
            dict([*properties(result, outcome, folder), *(unserved if _own_pass(outcome) else ())]),
            explain(result, outcome, folder) if outcome.verdict.red else "",
            _names(result, outcome),
        )
        for outcome in outcomes
    ]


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


def _names(result: Result, outcome: Outcome) -> tuple[str, str] | None:
    nodeid = result.nodeids.get(outcome.test) or shipped_nodeid(outcome.kind, result.cell, outcome.test)
    return junit_names(nodeid or outcome.test) if nodeid or "::" in outcome.test else None


def _own_pass(outcome: Outcome) -> bool:
    return outcome.kind == OWN and outcome.verdict is Verdict.PASSED


def rows_from_junit(path: Path) -> list[Row]:
    return rows_from_testcases(read_testcases(path))


def rows_from_testcases(cases: Iterable[ElementTree.Element]) -> list[Row]:
    """Tests that are not a cell's count only where they failed."""
    return complete(row for case in cases if (row := _from_testcase(case)))


def read_testcases(path: Path) -> list[ElementTree.Element]:
    try:
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a file that pytest's --junitxml wrote") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: half-written, or not junit XML ({error}); run its job again") from None
    if root.tag not in ("testsuites", "testsuite"):
        raise InputError(f"{path}: not a junit file; give one that pytest's --junitxml wrote")
    # An interrupted pytest leaves one with no name and nothing in it.
    return [case for case in root.iter("testcase") if case.get("name") or len(case)]


def _from_testcase(case: ElementTree.Element) -> Row | None:
    facts = {each.get("name", ""): each.get("value", "") for each in case.iterfind("properties/property")}
    problem = next((each for each in case if each.tag in ("failure", "error")), None)
    detail = "" if problem is None else printable(problem.text or "", 8000, lines=True)
    names = (case.get("classname", ""), case.get("name", ""))
    ours = {"cell", "verdict"} <= facts.keys()
    if ours and (problem is None or _verdict(facts["verdict"]).red):
        return Row.from_properties(_implied(case, facts, problem) | facts, detail, names)
    if problem is None:
        return None
    cause = _message(problem) or "failed"
    verdict = Verdict.REGRESSED if problem.tag == "failure" else Verdict.CONFIG
    if problem.tag == "error" and "crashed while running" in cause:
        verdict = Verdict.CANCELLED
    known = {"cell": case.get("classname") or "pytest", "test": case.get("name", ""), "gate": "none"}
    known |= {} if ours else {"kind": FOREIGN}
    return Row.from_properties(known | facts | {"verdict": verdict.value, "cause": cause}, detail, names)


def _implied(
    case: ElementTree.Element, facts: Mapping[str, str], problem: ElementTree.Element | None
) -> dict[str, str]:
    """For a testcase that has only the properties that are promised."""
    if "test" in facts:
        return {}
    name = case.get("name", "")
    within = name.partition(f"{facts['cell']}-")[2]
    implied = {"test": (within.removesuffix("]") if "[" in name else within) or name}
    if cause := _message(case.find("skipped") if problem is None else problem):
        implied["cause"] = cause
    if facts["verdict"] == Verdict.PASSED and any(gate.summary.figure in facts for gate in gates().values()):
        implied["marks"] = {"none": "ungated", "inconclusive": "inconclusive"}.get(facts.get("gate", ""), "")
    return implied


def _message(mark: ElementTree.Element | None) -> str:
    text = "" if mark is None else mark.get("message") or mark.text or ""
    return text.strip().partition("\n")[0]


def _split(row: Row) -> Iterator[Row]:
    if not row[SHUTDOWN]:
        yield row
        return
    yield replace(
        row, facts={name: text for name, text in row.facts.items() if not name.startswith(SHUTDOWN)}
    )
    facts = {name: row[name] for name in _OF_THE_CELL if row[name]}
    facts |= {name: text for name in ("cause", "evidence", "advice") if (text := row[f"{SHUTDOWN}_{name}"])}
    yield Row.from_properties(facts | {"test": SHUTDOWN, "verdict": row[SHUTDOWN], "gate": "none"})


def _verdict(text: str) -> Verdict:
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
