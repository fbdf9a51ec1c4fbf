"""Writes rows as one junit file, such as those of many jobs, and reads them from pytest's."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from servegate.errors import InputError
from servegate.record.verdict import Verdict
from servegate.registry import gates
from servegate.reports.failure import explained
from servegate.reports.rows import FOREIGN, Row, complete, read_verdict
from servegate.text import inert, inert_xml, printable


def to_xml(rows: Sequence[Row]) -> str:
    rows = complete(rows)
    root = Element("testsuites", name="servegate")
    suite = SubElement(root, "testsuite", name="servegate", tests=str(len(rows)))
    for total, ending in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(sum(row.verdict.junit == ending for row in rows)))
    suite.set("time", f"{sum(row.figure('seconds') or 0 for row in rows):.3f}")
    suite.extend([_testcase(row) for row in rows])
    ElementTree.indent(root)
    body = inert_xml(ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{body}\n'


def _testcase(row: Row) -> Element:
    names = row.names or (row.cell, "-".join(filter(None, (row.cell, row.test))))
    classname, name = (printable(each, 2000) for each in names)
    case = Element("testcase", classname=classname, name=name, time=f"{row.figure('seconds') or 0:.3f}")
    listed = SubElement(case, "properties")
    for key, value in row.facts.items():
        SubElement(listed, "property", name=key, value=value)
    if row.verdict.junit != "passed":
        message = ": ".join(filter(None, (row.verdict, row["cause"])))
        account = "\n".join(filter(None, (message, row["evidence"], row["advice"], row["repro"])))
        SubElement(case, row.verdict.junit, message=message).text = inert(row.detail or account)
    return case


def rows_from_junit(path: Path) -> list[Row]:
    return rows_from_testcases(testcases(read_junit(path)))


def rows_from_testcases(cases: Iterable[Element], only: Container[str] | None = None) -> list[Row]:
    """Tests that are not a cell's count only where they failed. `only` names the properties to read."""
    return complete(row for case in cases if (row := _from_testcase(case, only)))


def read_junit(path: Path) -> Element:
    try:
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; give a file that pytest's --junitxml wrote") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: half-written, or not junit XML ({error}); run its job again") from None
    if root.tag not in ("testsuites", "testsuite"):
        raise InputError(f"{path}: not a junit file; give one that pytest's --junitxml wrote")
    return root


def testcases(root: Element) -> list[Element]:
    # An interrupted pytest leaves one with no name and nothing in it.
    return [case for case in root.iter("testcase") if case.get("name") or len(case)]


def times_in(root: Element) -> list[str]:
    """When its cells started, and when pytest did."""
    starts = (each.get("value", "") for each in root.iter("property") if each.get("name") == "started")
    return list({*starts, *(suite.get("timestamp", "") for suite in root.iter("testsuite"))})


def properties_of(case: Element, only: Container[str] | None) -> dict[str, str]:
    wanted = (each for each in case.iter("property") if only is None or each.get("name", "") in only)
    return {each.get("name", ""): each.get("value", "") for each in wanted}


def _from_testcase(case: Element, only: Container[str] | None) -> Row | None:
    facts = properties_of(case, only)
    problem = next((each for each in case if each.tag in ("failure", "error")), None)
    detail = "" if problem is None else printable(problem.text or "", 8000, lines=True)
    names = (case.get("classname", ""), case.get("name", ""))
    ours = {"cell", "verdict"} <= facts.keys()
    if ours and (problem is None or read_verdict(facts["verdict"]).red):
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


def _implied(case: Element, facts: Mapping[str, str], problem: Element | None) -> dict[str, str]:
    """For a testcase that has only the properties that are promised."""
    if "test" in facts:
        return {}
    name = case.get("name", "")
    within = name.partition(f"{facts['cell']}-")[2]
    implied = {"test": (within.removesuffix("]") if "[" in name else within) or name}
    if cause := _message(case.find("skipped") if problem is None else problem):
        # pytest's words, and then those with which `explain` begins.
        cell, verdict = re.escape(facts["cell"]), re.escape(facts["verdict"])
        before = rf'^(?:failed on \w+ with ")?(?:{cell} \S+: )?(?:{verdict}: )?'
        implied["cause"] = re.sub(before, "", cause)
    if problem is not None and (evidence := explained(problem.text or "", "evidence")):
        implied["evidence"] = evidence[0]
    if facts["verdict"] == Verdict.PASSED and any(gate.summary.figure in facts for gate in gates().values()):
        implied["marks"] = {"none": "ungated", "inconclusive": "inconclusive"}.get(facts.get("gate", ""), "")
    return implied


def _message(mark: Element | None) -> str:
    text = "" if mark is None else mark.get("message") or mark.text or ""
    return text.strip().partition("\n")[0]
