"""Which cells run, what the exit status is, and what a user's own tests get."""

import json
import subprocess
import sys

import pytest

from support.data import CHECKOUT
from support.project import POINT, read_junit

FIVE_LINES = """
def test_it_can_add(server):
    assert server.complete("Question: What is 17 + 25?\\nAnswer:", stop=["\\n"]).split()[-1] == "42"
"""


def in_checkout(project, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--cell-results={project.results}"]
    done = subprocess.run(
        [*command, *arguments], cwd=CHECKOUT, env=project.env, capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_kimi_k3_without_gpus_skips_four_cells_and_is_not_green(project):
    status, output = in_checkout(project, "-m", "kimi_k3")
    cases = read_junit(project.results / "junit.xml")
    assert (status, {case.status for case in cases}, len({case["cell"] for case in cases})) == (
        1,
        {"skipped"},
        4,
    )
    assert "needs 8 x gfx950" in output


def test_strict_turns_a_skip_into_the_nodes_fault(project):
    run = project.servegate("run", "--cell=kimi_k3-atom", "--cell-strict")
    assert (run.status, {(case["verdict"], case.status) for case in run.cases}) == (1, {("node", "error")})


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        ([], 5, "no cell is named"),
        (["-m", "accuracy"], 5, "only when -m names their model"),
        (["-m", "not smoke"], 5, "no cell is named"),
        (["-m", "kimi_k33"], 5, "did you mean 'kimi_k3'"),
        (["-m", "kimi_k3 and transformers"], 5, "none of their tests"),
        (["--cell=kimi_k3-vlm"], 4, "did you mean 'kimi_k3-vllm'"),
        (["-m", "kimi_k3", "--cell-image=x"], 4, "one image cannot serve"),
        (["-m", "kimi_k3", "--cell-url=http://127.0.0.1:1"], 4, "takes one cell"),
        (["--cell=kimi_k3-atom", "--cell-url=http://me:secret@127.0.0.1:1"], 4, "$SERVEGATE_API_KEY"),
        (["--cell=kimi_k3-atom", "--cell-set", "accuracy.gsm8k.limt=5"], 4, "limit"),
        (["--cell=kimi_k3-atom", "--cell-baselines=nowhere"], 4, "no such folder"),
        (["--cell=kimi_k3-atom", "--cell-repeat=0"], 4, "1 or more"),
        (["--cell=kimi_k3-atom", "--cell-data", "/"], 4, "write --cell-data=/"),
    ],
)
@pytest.mark.engines
def test_a_run_that_starts_nothing_says_why(project, arguments, status, says):
    actual, output = in_checkout(project, *arguments)
    assert (actual, says in output, "Traceback" in output) == (status, True, False), output
    assert not list(project.results.glob("*/result.json"))


@pytest.mark.parametrize(
    "selection",
    [["-m", "kimi_k3 and (atom or sglang) and not perf"], ["-m", "kimi_k3", "-k", "dspark or c32"]],
)
@pytest.mark.engines
def test_plan_selects_what_pytest_selects(project, selection):
    _, collected = in_checkout(project, "--collect-only", "-q", *selection)
    planned = [
        cell["id"] for cell in json.loads(project.servegate("plan", "--format=json", *selection).output)
    ]
    tests = [line.partition("[")[2] for line in collected.splitlines() if "::" in line]
    assert planned == list(dict.fromkeys("-".join(test.split("-")[:2]) for test in tests))
    assert f"{len(tests)} tests" in project.servegate("plan", *selection).output


def test_the_plugin_imports_nothing_heavy_until_a_cell_is_named(pytester, own):
    pytester.makepyfile("""
        import sys

        def test_light():
            heavy = {"pydantic", "ruamel", "docker", "testcontainers", "requests", "lm_eval", "numpy", "rich"}
            assert not heavy & sys.modules.keys()
    """)
    assert own("-m", "not slow or vllm or revision").status == 0


def test_a_users_own_cell_and_server_fixtures_are_left_alone(pytester, own, project):
    project.write(a=project.process())
    pytester.makepyfile("""
        import pytest

        @pytest.fixture
        def server():
            return "mine"

        @pytest.mark.parametrize("cell", [1, 2])
        def test_own(cell, server):
            assert server == "mine"
    """)
    assert [case.status for case in own(*project.selection("a")).cases] == ["passed"] * 2
    assert project.starts() == []


@pytest.mark.parametrize("flags", [[], ["--ff"], ["-n", "2"]])
@pytest.mark.engines
def test_tests_in_two_folders_share_one_start_per_cell(pytester, own, project, flags):
    project.write(a=project.process(), b=project.process(), c=project.process())
    pytester.makepyfile(
        **{"one/test_one": FIVE_LINES, "two/test_two": "def test_point(perf_point): assert perf_point.perf"}
    )
    run = own(*project.selection(), *flags)
    assert (run.status, [case["verdict"] for case in run.cases]) == (0, ["passed"] * 6)
    events = [json.loads(line)["event"] for line in project.starts_file.read_text().splitlines()]
    assert sorted(events) == ["start"] * 3 + ["stop"] * 3
    assert "-n" in flags or events == ["start", "stop"] * 3


def test_a_users_failure_is_a_failure_and_a_server_fault_in_their_test_an_error(pytester, own, project):
    project.write(
        wrong=project.process(standin={"wrong": 1}),
        dies=project.process(standin={"fault": "crash", "fault_after": 1}),
        freezes=project.process(standin={"fault": "freeze", "fault_after": 1}, timeouts={"stall": 2}),
    )
    pytester.makepyfile(FIVE_LINES)
    run = own(*project.selection())
    assert [(c["verdict"], c.status) for c in run.cases] == [
        ("regressed", "failure"),
        ("crashed", "error"),
        ("hung", "error"),
    ]
    assert "== '42'" in run.cases[0].text
    project.assert_clean(containers=False)


def test_the_cell_fixture_starts_nothing_and_a_marker_narrows_a_test(pytester, own, project):
    project.write(a=project.process(tags=["special"]), b=project.process())
    pytester.makepyfile("""
        import pytest
        from servegate import Cell

        @pytest.mark.special
        def test_definition(cell):
            assert isinstance(cell, Cell) and cell.id.endswith("-a")
    """)
    assert [case.status for case in own(*project.selection(), "--strict-markers").cases] == ["passed"]
    assert project.starts() == []


def test_xfail_does_not_swallow_a_dead_server(pytester, own, project):
    project.write(a=project.process(standin={"fault": "exit_start"}))
    pytester.makepyfile("import pytest\n@pytest.mark.xfail" + FIVE_LINES)
    run = own(*project.selection())
    assert (run.status, run.cases[0].status) == (1, "error")


@pytest.mark.engines
def test_properties_are_the_same_with_and_without_xdist(project):
    paced = project.process(standin={"itl_ms": 50})
    project.write(a=paced, b=project.process(standin={"fault": "exit_start"}))
    # Notes depend on how busy the machine is.
    alone, spread = (
        {case.name: (case.status, case.properties.keys() - {"notes"}) for case in project.run(*flags).cases}
        for flags in ([], ["-n", "2"])
    )
    assert alone == spread


@pytest.mark.parametrize(("runtime", "verdict"), [("process", "config"), ("auto", "node")])
def test_an_image_on_trial_is_never_passed_by_a_process(project, runtime, verdict):
    project.write(a=project.process(runtime=runtime))
    run = project.run("--cell-image=acme/new:1", env={"DOCKER_HOST": f"unix://{project.root}/no.sock"})
    assert (run.verdicts("a"), project.starts()) == ([verdict], [])


def test_a_red_canary_calls_the_other_cells_off(project):
    large = {"long": POINT | {"requests": 400}}
    project.write(large=project.process(perf=large), small=project.process(standin={"fault": "exit_start"}))
    run = project.run("--cell-canary")
    assert [case["verdict"] for case in run.cases] == ["crashed", "cancelled"]
    assert project.log("large") == ""


@pytest.mark.parametrize("flags", [[], ["-n", "1"]])
@pytest.mark.engines
def test_x_stops_at_the_first_red_test_and_cleans_up(project, flags):
    slow = {"short": POINT | {"concurrency": [1, 2], "at_least": {"output_tok_s": 1e9}}}
    project.write(a=project.process(perf=slow), b=project.process())
    run = project.run("-x", *flags)
    assert (run.status, run.verdicts("a")[0]) == (1, "regressed")
    assert len(run.cases) == 3
    assert flags or [case["verdict"] for case in run.cases[1:]] == ["cancelled"] * 2
    assert flags or [each["verdict"] for each in project.result("b")["outcomes"]] == ["cancelled"]
    project.assert_clean(containers=False)
