"""However a run ends, what an earlier run left in its folder does not pass for its own."""

import errno
import os
import signal
import sys
from xml.etree import ElementTree

import psutil
import pytest

from servegate import cli
from servegate.catalog.load import load_catalog
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.plugin.result_files import JunitFile
from servegate.record.store import DiskReserve, read_result
from servegate.record.verdict import FaultError, Verdict
from servegate.reports.inputs import gather
from servegate.reports.junit import rows_from_junit, to_xml
from servegate.reports.rows import rows_of
from servegate.reports.stale import UNFINISHED, clear_stale_mark, mark_stale, mark_stale_for
from servegate.runner import recorder

from support.project import POINT, read_junit, until
from support.results import failed, point, result, write

PYTEST = (sys.executable, "-m", "pytest")
PAUSE = "pathlib.Path('paused').touch(); time.sleep(100)"


@pytest.fixture
def used(project):
    """Its cells have all passed before."""
    project.write(a=project.process(), b=project.process(), other=project.process())
    earlier = [result(point(), cell=project.id(key)) for key in ("a", "b", "other")]
    rows = [row for each in earlier for row in rows_of(each, write(project.results, each))]
    for junit in (project.results / "junit.xml", project.root / "elsewhere.xml"):
        junit.write_text(to_xml(rows), encoding="utf-8")
    assert green(project.results)
    return project


def green(path):
    return cli.main(["report", str(path), "--exit-code"]) == 0


def files(project):
    return {path: path.read_bytes() for path in project.results.rglob("*") if path.is_file()}


def names(junit):
    return sorted(
        (each.get("classname"), each.get("name")) for each in ElementTree.parse(junit).iter("testcase")
    )


@pytest.mark.parametrize("when", ["collection", "other_test"])
def test_a_run_that_is_killed_before_its_cells_is_red_and_loses_nothing(used, when):
    before = files(used)
    body = PAUSE if when == "collection" else f"def test_slow(): {PAUSE}"
    (used.root / "test_slow.py").write_text(f"import pathlib, time\n{body}\n")
    process = used.start("run", *used.selection("a", "b"), "test_slow.py", "--junitxml=elsewhere.xml")
    until((used.root / "paused").exists)
    process.kill()
    process.communicate()
    assert not any(map(green, [used.results, used.results / "junit.xml", used.root / "elsewhere.xml"]))
    assert set(before.values()) <= set(files(used).values())
    assert green(used.results / used.id("other"))
    if when == "other_test":
        assert (used.result("b")["planned"], used.result("b")["outcomes"]) == (["short-c2"], [])


def test_a_closed_output_changes_no_record_and_reports_name_tests_as_pytest_does(used):
    (used.root / "test_mine.py").write_text(
        "class TestMine:\n"
        "    def test_it(self, perf_point, record_property):\n"
        "        record_property('mine', 1)\n"
        "        assert not perf_point\n"
    )
    process = used.start(*used.selection("a"), "-v", "-W", "error::pytest.PytestWarning", program=PYTEST)
    process.stdout.close()
    assert process.wait(200) == 1
    (case,) = read_junit(used.results / "junit.xml")
    assert (case["verdict"], case["mine"]) == ("regressed", "1")
    assert [path.name for path in (used.results / used.id("a") / "attempts").iterdir()] == ["1"]
    assert sorted(path.name for path in used.results.iterdir() if path.is_file()) == ["junit.xml"]
    for source in (used.id("a"), "junit.xml"):
        cli.main(["report", str(used.results / source), "--format=junit", "-o", str(used.root / "all.xml")])
        assert names(used.root / "all.xml") == names(used.results / "junit.xml")
    assert len(gather([used.results / used.id("a"), used.results / "junit.xml"]).rows) == 1


def test_a_hangup_with_the_output_gone_is_an_orderly_interruption(used):
    used.write(a=used.process(perf={"long": POINT | {"requests": 100000}}), b=used.process())
    process = used.start("run", *used.selection("a", "b"))
    until(used.starts)
    process.stdout.close()
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(200) == 2
    assert [case["verdict"] for case in read_junit(used.results / "junit.xml")] == ["cancelled"] * 2
    assert not green(used.results / used.id("b"))
    used.assert_clean(containers=False)


def test_signals_as_the_session_finishes_do_not_lose_junit(used):
    (used.root / "conftest.py").write_text(
        "import signal\n"
        "from servegate.runner import interrupts\n"
        "def pytest_sessionfinish():\n"
        "    interrupts._ECHO_SECONDS = -1\n"
        "    for number in (signal.SIGTERM, signal.SIGINT): signal.raise_signal(number)\n"
    )
    (used.root / "test_broken.py").write_text("def test_it(perf_point): pass\nimport nowhere\n")
    run = used.finish(used.start(*used.selection("a"), "test_broken.py", program=PYTEST))
    assert (run.status, [case.status for case in run.cases]) == (2, ["error"])
    assert not green(used.results)


@pytest.mark.engines
def test_a_second_ctrl_c_leaves_one_testcase_with_a_verdict_for_each_test(used):
    (used.root / "test_mine.py").write_text(
        "import pathlib, time, pytest\n"
        "@pytest.fixture\n"
        f"def slow_to_end():\n    yield\n    {PAUSE}\n"
        "def test_it(cell, slow_to_end): assert False\n"
    )
    process = used.start(*used.selection("a"), "-n", "2", program=PYTEST)
    until((used.root / "paused").exists)

    def ended():
        os.killpg(process.pid, signal.SIGINT)
        return not psutil.wait_procs([psutil.Process(process.pid)], 2.5)[1]

    until(ended)
    assert [case["verdict"] for case in used.finish(process).cases] == ["cancelled"]


@pytest.mark.parametrize("flag", ["--cell-repeat=0", "--cell-baselines=nowhere"])
def test_a_usage_error_is_red_and_moves_no_cells_results(used, flag):
    assert used.finish(used.start(*used.selection("a"), flag, program=PYTEST)).status == 4
    assert (green(used.results), green(used.results / "junit.xml")) == (False, False)
    assert not list(used.results.glob("*/attempts"))


def test_a_refused_cell_stays_red_until_it_runs_itself(used):
    def refuse(*keys):
        (used.root / "args").write_text("\n".join([*used.selection(*keys), f"--cell-results={used.results}"]))
        mark_stale_for([f"@{used.root / 'args'}", "@nowhere", "--no-such-flag"])

    refuse("a")
    refuse("b")
    clear_stale_mark(used.results, [used.id("b")])
    assert [row.cell for row in rows_from_junit(used.results / UNFINISHED)] == [used.id("a")]
    clear_stale_mark(used.results, [used.id("a")])
    assert green(used.results)


def test_a_run_with_a_junit_file_of_its_own_leaves_that_of_other_cells(used):
    mark_stale(used.results, used.root / "elsewhere.xml", ["a-stranger"])
    assert (green(used.results / "junit.xml"), (used.root / "elsewhere.xml").exists()) == (True, False)


@pytest.mark.parametrize("command", ["run", "submit"])
def test_so_is_one_that_servegate_itself_finds(used, command):
    assert cli.main([command, *used.selection(), f"--cell-results={used.results}", "--cell-repeat=0"]) == 4
    assert (green(used.results), green(used.results / "junit.xml")) == (False, False)


def test_so_is_a_mistyped_model(used):
    assert used.finish(used.start("run", "-m", "no_such_model")).status == 5
    assert (green(used.results), green(used.results / "junit.xml")) == (False, False)


def test_an_earlier_result_that_cannot_be_moved_does_not_pass(used):
    (used.results / used.id("a") / "attempts").touch()
    process = used.start("run", *used.selection("a"), "--junitxml=elsewhere.xml")
    assert (used.finish(process).status, green(used.results)) == (1, False)


def test_a_run_of_no_test_or_no_cell_touches_nothing(used):
    before = files(used)
    assert used.finish(used.start("run", *used.selection(), "--collect-only")).status == 0
    for words in (["-m", "not slow"], [*used.selection("a"), "--co"], [f"--cell-catalog={used.catalog}"]):
        mark_stale_for([*words, f"--cell-results={used.results}", "--no-such-flag"])
    assert files(used) == before


def test_a_file_that_is_no_junit_is_not_moved(tmp_path):
    (log := tmp_path / "log").write_text("mine")
    mark_stale(tmp_path / "results", log)
    assert list(tmp_path.iterdir()) == [log]


def test_simultaneous_runs_share_the_junit_file(tmp_path):
    path, remarks = tmp_path / "junit.xml", []
    first, second = (JunitFile(path, Site(cache=tmp_path)) for _ in range(2))
    for file, stored in ((first, result(failed(), cell="a-red")), (second, result(point(), cell="a-green"))):
        with file.written([stored.cell], remarks.append):
            path.write_text(to_xml(rows_of(stored)), encoding="utf-8")
    assert ([row.cell for row in rows_from_junit(path)], len(remarks)) == (["a-red", "a-green"], 1)


@pytest.mark.parametrize(("cell", "warned"), [("a-green", [True]), ("a-red", [])])
def test_a_run_names_the_red_cells_that_its_junit_file_drops(tmp_path, cell, warned):
    path, remarks = tmp_path / "junit.xml", []
    path.write_text(to_xml(rows_of(result(failed(), cell="a-red"))), encoding="utf-8")
    mark_stale(tmp_path, path)
    with JunitFile(path, Site(cache=tmp_path)).written([cell], remarks.append):
        path.write_text(to_xml(rows_of(result(point(), cell=cell))), encoding="utf-8")
    assert ["did not select: a-red;" in remark for remark in remarks] == warned


@pytest.fixture
def new_recorder(used):
    entry = load_catalog([used.catalog], bundled=False).entries[used.id("a")]
    options = Options(Site(cache=used.root / "cache"), results=used.results)
    return lambda: recorder.Recorder(entry, options, ["gsm8k"])


def refuse(number):
    def write_atomically(*_):
        raise OSError(number, os.strerror(number))

    return write_atomically


def test_a_folder_that_another_run_is_writing_is_left_to_it(new_recorder):
    (running := new_recorder()).open(print)
    assert not new_recorder().claim()
    running.close()
    assert new_recorder().claim()


def test_a_retry_does_not_read_the_name_of_a_test_as_a_pattern(new_recorder):
    (own := new_recorder()).open(print)
    own.retry(failed("test_a.py::test_it[2**10]"), needs=())
    own.close()
    assert [attempt.test for attempt in read_result(own.folder).attempts] == ["test_a.py::test_it[2**10]"]


def test_the_reserve_makes_room_for_a_verdict_on_a_full_disk(new_recorder, monkeypatch):
    (own := new_recorder()).open(print)
    monkeypatch.setattr(recorder, "write_atomically", refuse(errno.ENOSPC))
    monkeypatch.setattr(DiskReserve, "release", lambda _: monkeypatch.undo())
    own.add(failed())
    own.close()
    assert [outcome.verdict for outcome in read_result(own.folder).outcomes] == [Verdict.CRASHED]


@pytest.mark.parametrize(
    ("number", "says"),
    [(errno.EACCES, "permission"), (errno.EROFS, "read-only"), (errno.ENOSPC, "Free some")],
)
def test_the_advice_fits_the_reason_why_results_cannot_be_written(new_recorder, monkeypatch, number, says):
    monkeypatch.setattr(recorder, "write_atomically", refuse(number))
    with pytest.raises(FaultError) as raised:
        new_recorder().open(print)
    assert says in raised.value.fault.advice
