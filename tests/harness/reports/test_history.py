import json
import re
import shlex
import shutil
import tomllib
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pytest

from servegate.analysis.causes import identity
from servegate.analysis.steps import lasting_steps
from servegate.cli import bisect, main
from servegate.record.judgement import Check, Judgement
from servegate.record.verdict import Verdict
from servegate.reports.history import runs as stored_runs
from servegate.reports.history.nodes import bad_nodes
from servegate.reports.properties import ALWAYS

from support.nights import CAUSES, broken, cell_run, healthy, image, write_night
from support.project import POINT
from support.results import HOSTILE, failed, fault, point, scored

STORED = {"results": {"junit": False}, "junit": {"folders": False}, "both": {}}
ENDINGS = {
    ".": lambda night: [scored()],
    "A": lambda night: broken(CAUSES[0], night)[:1],
    "B": lambda night: broken(CAUSES[1])[:1],
    "r": lambda night: [scored(0.9 - night / 100)],
    "R": lambda night: [scored(0.1)],
    "f": lambda night: broken("unknown flag", 0, Verdict.CONFIG)[:1],
    "n": lambda night: broken("GPU {0} holds 41 GB", night, Verdict.NODE)[:1],
    "c": lambda night: broken("stopped", 0, Verdict.CANCELLED)[:1],
    "s": lambda night: broken("needs a GPU", 0, Verdict.SKIPPED)[:1],
}


class Nights:
    """The last one that is added is reported on. The history holds it too, as a CI's artifacts may."""

    def __init__(self, root, capsys):
        self.root, self.capsys, self.count = root / "history", capsys, 0

    def add(self, *results, **how):
        self.last = write_night(self.root / f"night-{self.count}", results, **how)
        self.count += 1

    def tell(self, story, **how):
        for night, ending in enumerate(story):
            self.add(cell_run("m-a", night, ENDINGS[ending](night)), **how)

    def report(self, *flags):
        self.status = main(["report", str(self.last), f"--history={self.root}", *flags])
        output, self.errors = self.capsys.readouterr()
        return output

    def rows(self, *flags):
        return json.loads(self.report("--format=json", *flags))


@pytest.fixture
def nights(tmp_path, capsys):
    return Nights(tmp_path, capsys)


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
@pytest.mark.parametrize(
    ("story", "mark", "since"),
    [
        ("...", "steady", None),
        (".", "steady", None),
        ("A", "new", None),
        ("..A", "new", None),
        (".AAA", "known", 1),
        (".BAA", "known", 2),
        (".AAB", "new", None),
        (".AscnA", "known", 1),
        (".rrr", "known", 1),
        (".rrR", "new", None),
        (".AA.", "fixed", 1),
        (".AA..", "steady", None),
        (".AA..A", "new", None),
        (".A.A.", "flaky", None),
        (".A.A.A", "flaky", None),
        (".A.A.B", "new", None),
        (".A.A.AAA", "known", 5),
        (".A.A" + "." * 20, "steady", None),
        (".n.n.", "steady", None),
        (".AAA.AAA..A", "new", None),
        (".AAA.AAA.", "fixed", 5),
        (".A.A.BBB.", "fixed", 5),
        (".A.B.", "fixed", 3),
        (".r.r.R", "new", None),
        (".RrR", "known", 1),
        (".f.f.f", "new", None),
        (".cc", "new", None),
    ],
)
def test_a_test_is_marked_by_its_earlier_runs(nights, stored, story, mark, since):
    nights.tell(story, **stored)
    (row,) = nights.rows("--fail-on=new")
    assert (row["history"], row.get("since")) == (mark, since and f"2026-03-{2 + since:02} (night-{since})")
    assert nights.status == (mark == "new")


def test_red_green_and_red_again_on_one_image_is_flaky(nights):
    for night, ending in enumerate(".A.A"):
        nights.add(cell_run("m-a", night, ENDINGS[ending](night), used={"image_digest": image(0)}))
    assert nights.rows()[0]["history"] == "flaky"


@pytest.mark.parametrize(("others", "status"), [([], 1), ([cell_run("m-b", 1, [scored()], node=2)], 0)])
def test_a_known_fault_of_the_node_is_let_through_only_if_some_test_ran(nights, others, status):
    nights.tell("n")
    nights.add(cell_run("m-a", 1, ENDINGS["n"](1)), *others)
    assert (nights.rows("--fail-on=new")[0]["history"], nights.status) == ("known", status)
    assert ("no test got to run" in nights.errors) == bool(status)


def missing(*metrics, speed=1):
    outcome = point(speed=speed)
    checks = [
        Check(metric=name, gate="threshold", verdict="regressed", text=f"{name} 9 is above its ceiling of 5")
        for name in metrics
    ]
    judgement = Judgement(verdict="regressed", gate="threshold", reason=checks[0].text, checks=checks)
    return outcome.model_copy(update={"verdict": Verdict.REGRESSED, "judgement": judgement})


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
@pytest.mark.parametrize(
    ("outcomes", "mark"),
    [
        ([missing("p99_ttft_ms"), missing("p99_ttft_ms", "p99_tpot_ms")], "new"),
        ([missing("p99_ttft_ms", "p99_tpot_ms"), missing("p99_tpot_ms")], "known"),
        ([missing("p99_ttft_ms", "e2e"), missing("p99_ttft_ms"), missing("p99_ttft_ms", "e2e")], "known"),
        ([missing("p99_tpot_ms"), missing("p99_tpot_ms", speed=0.4)], "new"),
        ([missing("p99_ttft_ms"), missing("p99_ttft_ms", speed=0.4)], "known"),
    ],
)
def test_a_known_miss_of_one_limit_hides_no_other(nights, stored, outcomes, mark):
    for night, outcome in enumerate(outcomes):
        nights.add(cell_run("m-a", night, [outcome]), **stored)
    assert nights.rows()[0]["history"] == mark


def test_the_summary_shows_the_other_miss_and_a_command_for_where_the_results_now_are(nights):
    nights.add(cell_run("m-a", 0, [missing("ttft", "tpot")]), junit=False)
    text = nights.report()
    assert "- Also: tpot 9 is above" in text
    assert f"\nservegate repro {nights.last}/m-a --test=8k1k-c8  # where it ran: " in text


def test_the_runs_of_one_report_are_not_each_others_history(nights):
    nights.tell(".")
    write_night(nights.root / "tonight/first", [cell_run("m-a", 1, ENDINGS["A"](1))])
    write_night(nights.root / "tonight/second", [cell_run("m-a", 1.1, ENDINGS["A"](1))])
    nights.last = nights.root / "tonight"
    assert [row["history"] for row in nights.rows()] == ["new", "new"]


def bare_junit(day, *messages):
    """As pytest writes it, with only the properties that are promised."""
    root = Element("testsuite", timestamp=f"2026-03-0{day}T09:00:00", time="3600")
    for test, message in zip(("gsm8k", "8k1k-c1"), messages, strict=False):
        case = SubElement(root, "testcase", classname="t", name=f"t[m-a-{test}]")
        listed, verdict = SubElement(case, "properties"), "config" if message else "passed"
        for name, value in zip(ALWAYS, ("m-a", verdict, "none", "", ""), strict=True):
            SubElement(listed, "property", name=name, value=value)
        if message:
            text = f"m-a {test}: config: unknown flag\n  evidence  error: unrecognized arguments: {message}"
            SubElement(case, "error", message=f'failed on setup with "{text}"').text = text
    return tostring(root)


@pytest.mark.parametrize(("before", "mark"), [("", "new"), ("--other", "new"), ("--old", "known")])
def test_bare_junit_has_causes_and_a_copy_of_it_is_not_its_history(nights, before, mark):
    nights.root.mkdir()
    nights.last = nights.root.parent / "junit.xml"
    (nights.root / "b.xml").write_bytes(bare_junit(1, before, before))
    for file in (nights.root / "a.xml", nights.last):
        file.write_bytes(bare_junit(2, "--old", "--old"))
    assert [(row["cause"], row["history"]) for row in nights.rows()] == [("unknown flag", mark)] * 2


def test_a_result_is_not_known_from_its_own_bare_junit_file(nights):
    why = fault(Verdict.CONFIG, "unknown flag", evidence="error: unrecognized arguments: --old")
    nights.add(cell_run("m-a", 0, [failed(why=why)]), junit=False)
    (nights.root / "tonight.xml").write_bytes(bare_junit(2, "--old"))
    assert nights.rows()[0]["history"] == "new"
    nights.add(cell_run("m-a", 1, [failed(why=why)]), junit=False)
    (nights.root / "night-0").rename(nights.root.parent / "gone")
    assert nights.rows()[0]["history"] == "known"


def test_a_test_of_no_cell_is_not_known_from_a_copy_of_its_own_job(nights):
    nights.tell("..")
    own = '<testcase classname="t" name="x"><failure message="assert False"/></testcase>'
    for job, hour in (("a", 1), ("b", 2)):
        case = own if job == "a" else '<testcase name="y"/>'
        text = f'<testsuite timestamp="2026-03-03T0{hour}:00:00">{case}</testsuite>'
        (nights.last / f"{job}.xml").write_text(text)
    nights.last = shutil.copytree(nights.last, nights.root.parent / "results")
    assert [row["history"] for row in nights.rows() if row["test"] == "x"] == ["new"]


def test_the_same_fault_of_another_node_is_new(nights):
    for night in range(2):
        nights.add(cell_run("m-a", night, ENDINGS["n"](night), node=night))
    assert nights.rows()[0]["history"] == "new"


def test_the_default_exit_status_stays_and_new_needs_a_history(nights, capsys):
    nights.tell(".AA")
    assert "1 of 1 cell red, nothing new" in nights.report("--exit-code")
    assert nights.status == 1
    assert main(["report", str(nights.last), "--fail-on=new"]) == 4
    assert "add --history DIR" in capsys.readouterr().err


def test_later_runs_and_copies_of_this_one_do_not_count(nights):
    nights.tell("..AAA")
    nights.last = shutil.copytree(nights.root / "night-2", nights.root.parent / "results")
    assert nights.rows()[0]["history"] == "new"


def test_a_results_folder_that_is_used_again_is_its_own_history(project):
    project.write(a=project.process(argz=1))
    for _ in range(2):
        project.run()
    run = project.servegate("report", "results", "--history=results", "--fail-on=new")
    assert (run.status, "**known** since" in run.output) == (0, True)


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
@pytest.mark.parametrize(("story", "mark"), [("x.x", "new"), (".xx", "known")])
def test_a_failed_shutdown_is_known_only_if_no_clean_one_came_between(nights, stored, story, mark):
    for night, ending in enumerate(story):
        nights.add(cell_run("m-a", night, [scored()], shutdown=fault() if ending == "x" else None), **stored)
    assert [(row["test"], row["history"]) for row in nights.rows()] == [
        ("gsm8k", "steady"),
        ("shutdown", mark),
    ]


def test_a_cell_that_is_broken_again_after_it_was_mended_is_new(nights):
    typo = [failed("accuracy", fault(Verdict.CONFIG, "unknown key"))]
    for night, outcomes in enumerate([typo, [scored()], typo]):
        nights.add(cell_run("m-a", night, outcomes))
    assert nights.rows()[0]["history"] == "new"


@pytest.mark.parametrize(("story", "mark"), [("x.x", "new"), (".xx", "known"), ("x" * 9 + ".x", "new")])
@pytest.mark.parametrize("properties", [{}, {"cell": "m-a", "gate": "none", "image": "", "repro": ""}])
def test_junit_files_with_no_times_go_by_their_names(nights, story, mark, properties):
    nights.root.mkdir()
    for night, ending in enumerate(story):
        own = properties and properties | {"verdict": "crashed" if ending == "x" else "passed"}
        listed = "".join(f'<property name="{name}" value="{value}"/>' for name, value in own.items())
        body = f"<properties>{listed}</properties>" + '<error message="it died"/>' * (ending == "x")
        nights.last = nights.root / f"run-{night + 1}.xml"
        nights.last.write_text(
            f'<testsuite><testcase classname="t" name="t[m-a-x]">{body}</testcase></testsuite>'
        )
    assert nights.rows()[0]["history"] == mark


def test_a_new_failure_says_what_changed_since_it_was_green_and_how_to_bisect(nights):
    before = {"revision": "aaa", "driver": "6.14", "argv": ["vllm", "--block-size", "16"], "env": {"A": "1"}}
    now = {"revision": "bbb", "driver": "6.16", "argv": ["vllm", "--block-size", "64"], "env": {"A": "2"}}
    nights.add(cell_run("m-a", 0, [scored()], used=before))
    nights.add(cell_run("m-a", 1, ENDINGS["B"](1)))
    nights.add(cell_run("m-a", 2, ENDINGS["A"](2), node=2, used=now | {"catalog": "my cells.yaml"}))
    (row,) = nights.rows()
    assert row["last_green"] == "2026-03-02 (night-0)"
    assert row["changed"].splitlines() == [
        f"image: {image(0)} -> {image(2)}",
        "revision: aaa -> bbb",
        "hardware driver: 6.14 -> 6.16",
        "component aiter: 0.1.0 -> 0.1.1",
        "argv --block-size: 16 -> 64",
        "env A: 1 -> 2",
        "node: node-1 -> node-2",
    ]
    images = ["--images", *map(image, range(3))]
    words = ["servegate", "bisect", "m-a", *images, "--test=gsm8k", "--cell-catalog=my cells.yaml"]
    assert shlex.split(row["bisect"]) == words
    assert [part for part in (row["bisect"], "aiter: 0.1.0 -&gt; 0.1.1") if part not in nights.report()] == []


def test_a_changed_limit_is_named_and_so_is_a_flag_with_which_no_server_started(nights):
    before = {"source": "a.yaml", "accuracy": {"gsm8k": {"threshold": 0.9}}, "args": {}}
    now = {"source": "b.yaml", "accuracy": {"gsm8k": {"threshold": 0.99}}, "args": {"--x": 1}, "later": 1}
    same = {"image_digest": image(0), "components": {}}
    nights.add(cell_run("m-a", 0, [scored()], used=same, definition=before))
    nights.add(cell_run("m-a", 1, ENDINGS["f"](1), used=same | {"argv": []}, definition=now))
    assert nights.rows()[0]["changed"].splitlines() == [
        "cell accuracy.gsm8k.threshold: 0.9 -> 0.99",
        "cell args.--x: unset -> 1",
    ]
    nights.add(cell_run("m-a", 2, ENDINGS["B"](2)))
    assert nights.rows()[0]["changed"] == "the cell's entry in the catalog, which no longer loads"


def test_the_printed_command_bisects_that_test_of_the_cell_as_it_ran(project, nights, monkeypatch):
    project.write(a={"backend": "vllm", "image": "x", "perf": {"8k1k": POINT | {"concurrency": [1, 16]}}})
    monkeypatch.chdir(project.root)
    cell, tried = project.id("a"), []
    used = {"catalog": str(project.catalog), "overridden": ["image", "env.A", "env.KEY"]}
    for night, floor in enumerate((100, 10**9)):
        definition = {"env": {"A": "1", "KEY": "***"}}
        nights.add(cell_run(cell, night, [point(1, floor=floor)], used=used, definition=definition))
    monkeypatch.setattr(bisect, "call", lambda argv: tried.extend(argv) or 2)
    assert main(shlex.split(nights.rows()[0]["bisect"])[1:]) == 2
    assert [word for word in tried if word.startswith(("--cell-set", "--cell-test", "--cell-image"))] == [
        '--cell-set=env.A="1"',
        "--cell-test=8k1k-c1",
        f"--cell-image={image(0)}",
    ]


def test_junit_alone_tells_the_image_and_the_node(nights):
    nights.tell(".A", folders=False)
    (row,) = nights.rows()
    assert (row["changed"], image(0) in row["bisect"]) == (f"image: {image(0)} -> {image(1)}", True)


def test_there_is_nothing_to_bisect_on_one_image(nights):
    for night, ending in enumerate(".A"):
        nights.add(cell_run("m-a", night, ENDINGS[ending](night), used={"image_digest": image(0)}))
    (row,) = nights.rows()
    assert (row["changed"], "bisect" in row) == ("nothing that the two runs recorded", False)


def test_what_cannot_be_read_is_named_and_passed_over(nights):
    nights.tell("....AA")
    bad = {
        nights.root / "night-0/junit.xml": "<testsuite><testc",
        nights.root / "night-1/m-a/result.json": '{"schema": 1, "outcomes": [3]}',
        nights.root / "old.zip": "PK",
        nights.root / "monday.xml": "",
    }
    for file, text in (*bad.items(), (nights.root / "coverage.xml", "<coverage/>")):
        file.write_text(text)
    later = nights.root / "night-2/m-a/result.json"
    later.write_text(later.read_text().replace('"schema":1', '"schema":2'))
    (nights.root / "loop").symlink_to(nights.root)
    assert (nights.rows("--fail-on=new")[0]["history"], nights.status) == ("known", 0)
    named = re.findall(r"passed over (\S+):", nights.errors)
    assert sorted(named) == sorted(map(str, [*bad, later]))


def test_the_first_night_has_no_history_and_says_so(nights):
    nights.tell("A")
    nights.root = nights.root / "absent"
    assert "1 new cause" in nights.report("--fail-on=new")
    assert (nights.status, "absent: holds no earlier run" in nights.errors) == (1, True)


def test_fifty_reds_from_three_causes_fit_one_screen_with_the_new_cause_first(nights, capsys):
    for night in range(2):
        red = [at for at in range(50) if night or at % 3 != 2]
        outcomes = [broken(CAUSES[at % 3], at) if at in red else healthy(1, 1) for at in range(100)]
        nights.add(*(cell_run(f"m{at}-a", night, each, node=at % 8) for at, each in enumerate(outcomes)))
    main(["report", str(nights.last)])
    without, marked = capsys.readouterr().out, nights.report()
    for text in (without, marked):
        shown = re.sub(r"</summary>.*?</details>", "", text, flags=re.DOTALL)
        assert sum(len(line) // 120 + 1 for line in shown.splitlines() if line not in ("", "```")) <= 45
        assert [text.count(part) for part in ("no MoE kernel", "a GPU memory access", "KeyError")] == [
            1,
            1,
            1,
        ]
        assert [
            at for at in range(50) if f"m{at}-a" not in shown or f"repro results/m{at}-a" not in text
        ] == []
    assert marked.index("KeyError") < marked.index("no MoE kernel")
    nights.report("--annotate")
    assert re.findall("::error title=(.*?)::", nights.errors)[0] == "16 cells%3A crashed%2C new"
    assert nights.errors.count("::error") == 3


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("score 0.91 is below the threshold of 0.93", "score 0.9 is below the threshold of 0.95", True),
        ("fell, 1 answer lost, p = 1e-05", "fell, 20 answers lost, p = 0.003", True),
        ("GPU 3 of n1 holds 900 MiB", "GPU 0 of n1 holds 41.2 GB", True),
        ("the server exited with code 1: KeyError: 'x'", "decode-2 stopped working: KeyError: 'x'", True),
        (
            "it died: OSError: cannot map /tmp/a8f/x.so at 0x7f00",
            "it died: OSError: cannot map /b at 0xab",
            True,
        ),
        ("the server exited with code 1", "the server exited with code 3", False),
        ("the server was killed by SIGKILL", "the server was killed by SIGSEGV", False),
        ("it died: KeyError: 'weight_scale'", "it died: KeyError: 'bias'", False),
        (
            "it died: ValueError: no DeepseekV3ForCausalLM",
            "it died: ValueError: no DeepseekV4ForCausalLM",
            False,
        ),
        ("it died: KeyError: 'layers.0.mlp.w13_bias'", "it died: KeyError: 'layers.7.mlp.w13_bias'", True),
        ("it died: KeyError: 'layers.0.mlp.w13_bias'", "it died: KeyError: 'layers.0.attn.k_scale'", False),
        ("it died: KeyError: 'req_8f3e2a91'", "it died: KeyError: 'req_0b7c11de'", True),
        ("it died: OSError: build [module_moe] failed", "it died: OSError: build [module_mla] failed", False),
        ("it died: OSError: ('no kernel', 1)", "it died: OSError: ('no scale', 1)", False),
        ("it died: OSError: Failed. No kernel", "it died: OSError: Failed. No scale", False),
        ("it died: ValueError: no fp8 backend", "it died: ValueError: no fp4 backend", False),
        ("a request failed: HTTP 400", "a request failed: HTTP 500", False),
        ("the prefill worker exited with code 1", "decode worker 2 exited with code 1", True),
        (
            "score 0.8 is below the threshold of 0.9 on 1319 questions: 1 of 1319 answers fall into a loop",
            "score 0.7 is below the threshold of 0.9 on 900 of 1319 questions, stopped early",
            True,
        ),
        ("at 512 tokens: 1 of 5 right and 2 corrupt, against", "at 512 tokens: 0 of 5 right, against", True),
        ("assert '42' in 'It is forty'", "assert '42' in \"I don't know\"", True),
        ("assert 'Lyon' == 'Paris'", "assert 'Nice' == 'Paris'", True),
        ("assert 'Lyon' == 'Paris'", "assert 'Lyon' == 'Rome'", False),
        ("p90_ttft_ms 9 is above its ceiling", "p99_ttft_ms 9 is above its ceiling", False),
    ],
)
def test_figures_and_addresses_make_no_other_cause(one, other, same):
    assert (identity(Verdict.CRASHED, one, "") == identity(Verdict.CRASHED, other, "")) == same


@pytest.mark.parametrize(
    ("cause", "one", "other", "same"),
    [
        ("graph capture failed (it exited)", "NameError: no name 'a'", "RuntimeError: no GEMM", False),
        (
            "a worker died: killed by SIGABRT (it exited)",
            "cannot find a kernel",
            "HIP error: capturing",
            False,
        ),
        ("the server exited with code 1", "fatal: no licence", "fatal: no kernel", False),
        ("the server exited with code 1", "INFO loading", "INFO capturing", True),
        ("the GPU ran out of memory (it exited)", "OutOfMemoryError: HIP", "InductorError: HIP", True),
    ],
)
def test_the_evidence_counts_where_the_cause_says_only_how_it_ended(cause, one, other, same):
    assert (identity(Verdict.CRASHED, cause, one) == identity(Verdict.CRASHED, cause, other)) == same


def test_the_same_assertion_in_two_tests_is_two_causes():
    tests = ("t.py::a[m-a]", "t.py::b[m-a]", "t.py::a[m-b]")
    found = [identity(Verdict.REGRESSED, "assert False", "", test=test) for test in tests]
    assert found[0] == found[2] != found[1]


def test_two_unknown_flags_are_two_causes():
    flags = ("--old", "--older", "--old")
    found = [identity(Verdict.CONFIG, "unknown flag", f"error: unrecognized arguments: {it}") for it in flags]
    assert found[0] == found[2] != found[1]


def cluster(nights, fails, count=6):
    """Six cells that go round three nodes."""
    for night in range(count):
        runs = []
        for cell in range(6):
            node = (cell + night) % 3
            runs.append(
                cell_run(f"m-c{cell}", night, ENDINGS[".B"[fails(night, cell, node)]](night), node=node)
            )
        nights.add(*runs, junit=False)
    return nights.report()


def test_a_node_that_fails_cells_which_pass_elsewhere_is_named_with_the_line_to_exclude_it(nights):
    text = cluster(nights, lambda night, cell, node: node == 2)
    assert "Node node-2 failed 12 of its last 12 runs" in text
    assert tomllib.loads(re.search("^exclude.*", text, re.MULTILINE)[0]) == {"exclude": "node-2"}


def test_a_bad_image_does_not_hide_a_bad_node(nights):
    for night in range(12):
        runs = []
        for cell in range(12):
            node = (cell + night) % 4
            ending = "A" if cell < 4 and night == 11 else "B" if node == 3 and night > 8 else "."
            runs.append(cell_run(f"m-c{cell}", night, ENDINGS[ending](night), node=node))
        nights.add(*runs, junit=False)
    assert 'exclude = "node-3"' in nights.report()


@pytest.mark.parametrize(
    "fails",
    [
        pytest.param(lambda night, cell, node: night == 11, id="a bad image"),
        pytest.param(lambda night, cell, node: cell < 2, id="broken cells"),
        pytest.param(lambda night, cell, node: node == 2 and night < 7, id="a mended node"),
    ],
)
def test_no_node_is_named_for_what_is_not_its_fault(nights, fails):
    assert "exclude" not in cluster(nights, fails, 12)


@pytest.mark.parametrize(("red", "named"), [({10}, False), ({2, 5, 8, 11}, True)])
def test_where_one_node_runs_a_whole_night_one_bad_image_does_not_condemn_it(nights, red, named):
    for night in range(13):
        runs = (
            cell_run(f"m-c{at}", night, ENDINGS[".B"[night in red]](0), node=night % 3) for at in range(6)
        )
        nights.add(*runs, junit=False)
    assert ("exclude" in nights.report()) == named


def test_a_node_that_broke_last_night_is_named_among_flaky_cells():
    def run(cell, night):
        node = (cell + night) % 8
        red = (night, node) == (11, 0) or (night < 10 and (cell + 7 * night) % 13 == 0)
        verdict = Verdict.CRASHED if red else Verdict.PASSED
        return stored_runs.TestRun(
            stored_runs.Source(night, "", "", None), verdict, (), str(node), "", "", ()
        )

    history = {(str(cell), "t"): [run(cell, night) for night in range(12)] for cell in range(64)}
    assert [(node.name, node.failed) for node in bad_nodes(history)] == [("0", 8)]


def test_a_node_is_not_named_for_cells_that_were_refused_on_it(nights):
    for night in range(4):
        red = [night == 3 and at < 3 for at in range(6)]
        runs = (cell_run(f"m-c{at}", night, ENDINGS[".f"[it]](0), node=int(it)) for at, it in enumerate(red))
        nights.add(*runs, junit=False)
    assert "exclude" not in nights.report()


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_a_step_that_passed_every_gate_is_named_with_its_first_run_and_what_changed(nights, stored):
    for night, noise in enumerate(np.random.default_rng(0).normal(1, 0.005, 32)):
        speeds = (noise * (0.98 if night >= 20 else 1), noise)
        nights.add(cell_run("m-a", night, healthy(*speeds)), **stored)
    (row,) = [row for row in nights.rows("--fail-on=new") if "steps" in row]
    assert (row["test"], row["history"], nights.status) == ("8k1k-c1", "steady", 0)
    assert re.search(r"worse: total_tok_s -[12]\.\d%, from .* since 2026-03-22 \(night-20\)", row["steps"])
    assert f"image: {image(19)} -> {image(20)}" in row["step_changed"]
    assert "Lasting step in **m-a** 8k1k-c1, worse:" in nights.report()


def test_a_score_on_fewer_questions_is_no_step(nights):
    for night in range(20):
        nights.add(cell_run("m-a", night, [scored() if night < 10 else scored(0.99, questions=100)]))
    assert "steps" not in nights.rows()[0]


@pytest.mark.parametrize(
    ("levels", "starts"),
    [
        ([(40, 1)], []),
        ([(20, 1), (1, 0.5), (20, 1)], []),
        ([(20, 1), (4, 0.8), (20, 1)], []),
        ([(30, 1), (4, 0.8)], []),
        ([(30, 1), (5, 0.8)], [30]),
        ([(10, 1), (1, 0.3), (19, 1), (15, 0.97)], [30]),
        ([(15, 1), (15, 0.95), (15, 0.9)], [15, 30]),
        ([(15, 1), (15, 0.9), (15, 1)], [30]),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.005])
def test_only_a_step_that_lasts_is_found(levels, starts, noise):
    values = np.concatenate([np.full(count, level) for count, level in levels])
    values = values * np.random.default_rng(1).normal(1, noise, len(values))
    assert [step.start for step in lasting_steps(values)] == starts


def test_two_percent_in_one_of_noise_is_found_and_noise_alone_is_not():
    series = np.random.default_rng(2).normal(1, 0.01, (400, 60))
    assert sum(bool(lasting_steps(each)) for each in series) < 4
    series[:, 48:] *= 0.98
    assert sum(bool(lasting_steps(each)) for each in series) > 360


def test_text_from_the_history_stays_text(nights):
    nights.add(cell_run("m-a", 0, [scored()], used={"host": HOSTILE, "image_digest": HOSTILE}))
    nights.last.rename(nights.root / "<img src=x> ##[error]")
    nights.add(cell_run("m-a", 1, ENDINGS["A"](1)))
    text = nights.report()
    assert not [line for line in text.splitlines() if line.lstrip().startswith("::") or "##[" in line]
    assert not re.search("<img|<script|@someone", re.sub(r"(?ms)^(`{3,})$.*?^\1$", "", text))
