"""Rows as one junit file, such as those of many jobs."""

from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from servegate.reports.rows import Row, complete
from servegate.text import inert, inert_xml, printable


def to_xml(rows: Sequence[Row]) -> str:
    rows = complete(rows)
    counts = Counter(row.verdict.junit for row in rows)
    root = Element("testsuites", name="servegate")
    suite = SubElement(
        root,
        "testsuite",
        name="servegate",
        tests=str(len(rows)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        skipped=str(counts["skipped"]),
        time=f"{sum(row.figure('seconds') or 0 for row in rows):.3f}",
    )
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
