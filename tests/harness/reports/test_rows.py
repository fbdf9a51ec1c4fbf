import pytest

from servegate.errors import InputError
from servegate.record.result import Outcome
from servegate.record.verdict import Verdict
from servegate.reports.junit import rows_from_junit, to_xml
from servegate.reports.properties import properties
from servegate.reports.rows import Row, complete, rows_of
from servegate.reports.status import exit_status

from support.results import failed, fault, hostile, point, result, scored

FOREIGN = """<testsuites><testsuite>
<testcase classname="tests.unit" name="test_fine"/>
<testcase classname="tests.unit" name="test_skipped"><skipped/></testcase>
<testcase classname="tests.unit" name="test_sum"><failure message="assert 1 == 2">long</failure></testcase>
<testcase classname="tests.perf" name="test_point"><error message="gw0 crashed while running it"/></testcase>
<testcase name="late"><properties><property name="cell" value="a-b"/><property name="verdict" value="passed"/>
</properties><error message="failed on teardown"/></testcase>
<testcase name="new"><properties><property name="cell" value="a-c"/><property name="verdict" value="melted"/>
</properties></testcase>
</testsuite></testsuites>"""


def test_a_planned_test_with_no_outcome_is_cancelled():
    rows = rows_of(result(scored(), planned=["gsm8k", "8k1k-c1"], finished=None))
    assert [(row.test, row.verdict) for row in rows] == [("gsm8k", "passed"), ("8k1k-c1", "cancelled")]
    assert exit_status(rows) == 1


def test_a_result_with_nothing_in_it_is_red():
    assert [row.verdict for row in rows_of(result())] == ["cancelled"]


def test_a_shutdown_fault_is_red_under_its_own_verdict_by_either_path():
    stored = result(scored(), shutdown=fault(Verdict.NODE, "VRAM never came free"))
    from_pytest = [Row.from_properties(dict(properties(stored, stored.outcomes[0])))]
    assert exit_status(from_pytest) == 1
    for rows in (complete(from_pytest), rows_of(stored)):
        assert [(row.test, row.verdict) for row in rows] == [("gsm8k", "passed"), ("shutdown", "node")]
        assert rows[1]["cause"] == "VRAM never came free"
        assert not rows[0].red


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        ([], 1),
        (["skipped"], 1),
        (["skipped", "passed"], 0),
        (["known_failure"], 0),
        *((["passed", verdict], 1) for verdict in Verdict if verdict.red),
    ],
)
def test_the_exit_status_needs_a_measurement_and_nothing_red(verdicts, status):
    assert exit_status([Row.from_properties({"cell": "a-b", "verdict": each}) for each in verdicts]) == status


def test_a_test_that_had_no_server_does_not_make_up_for_skipped_ones(tmp_path):
    own, skipped = Outcome(test="own", kind="custom", verdict="passed"), failed(why=fault(Verdict.SKIPPED))
    rows = rows_of(result(own, skipped, phases={}))
    (tmp_path / "junit.xml").write_text(to_xml(rows), encoding="utf-8")
    assert exit_status(rows) == exit_status(rows_from_junit(tmp_path / "junit.xml")) == 1
    assert exit_status(rows_of(result(own, phases={}))) == exit_status(rows_of(result(own, skipped))) == 0


def test_rows_come_back_from_junit_unchanged(tmp_path):
    skipped = failed("chat", fault(Verdict.SKIPPED))
    rows = [*rows_of(hostile()), *rows_of(result(scored(), point(), skipped, shutdown=fault(Verdict.NODE)))]
    (tmp_path / "junit.xml").write_text(xml := to_xml(rows), encoding="utf-8")
    assert rows_from_junit(tmp_path / "junit.xml") == rows
    assert 'tests="7" failures="1" errors="2" skipped="1"' in xml


def test_foreign_tests_count_only_where_they_failed(tmp_path):
    (tmp_path / "junit.xml").write_text(FOREIGN)
    rows = rows_from_junit(tmp_path / "junit.xml")
    assert [row.test for row in rows] == ["test_sum", "test_point", "late", "new"]
    assert all(row.red for row in rows)
    assert (rows[0]["cause"], rows[1].verdict) == ("assert 1 == 2", "cancelled")


@pytest.mark.parametrize("content", [b"", FOREIGN[:120].encode(), b"<html/>", b"\xff\x00"])
def test_a_damaged_junit_file_is_one_line(tmp_path, content):
    (tmp_path / "junit.xml").write_bytes(content)
    with pytest.raises(InputError, match=r"\A\S+junit\.xml: .*\Z"):
        rows_from_junit(tmp_path / "junit.xml")
