"""Sound servers of each kind, and how their probes are selected, ordered and shown."""

import pytest

from support.project import SUMS, Project

ORDER = ["sampling", "logprobs", "tools", "cache", "concurrency", "length", "after_load"]
SMALL = {"context": 8192, "pool": 16384}
QUICK = ("--cell-set=probes.after_load.seconds=0.5", "--cell-set=probes.concurrency.up_to=4")
FORCED = {"method": "mtp", "num_speculative_tokens": 3, "synthetic_acceptance_length": 2.5}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("healthy"))
    parsers = "--enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2"
    chat = {name: {"api": "chat"} for name in ORDER}

    def cell(backend, probes="all", **fields):
        return project.engine(backend, **{"perf": {}, "standin": SMALL, "probes": probes} | fields)

    project.write(
        vllm=cell("vllm", accuracy={"sums": SUMS}, perf=None),
        thinking=cell("vllm", chat, args=parsers),
        cramped=cell("sglang", chat, args="--context-length 1024 --reasoning-parser kimi_k2"),
        sglang=cell("sglang", args="--disable-radix-cache --tool-call-parser kimi_k2"),
        atom=cell("atom", args="--max-model-len 8192"),
        forced=cell("vllm", args={"--speculative-config": FORCED}),
    )
    return project


@pytest.fixture(scope="module")
def run(project):
    return project.run("--cell-strict", *QUICK, env={"GITHUB_STEP_SUMMARY": str(project.root / "summary.md")})


def probes(run, cell):
    return {case["probe"]: case for case in run.of(cell) if case["kind"] == "probes"}


@pytest.mark.parametrize(
    ("cell", "skipped"),
    [
        ("vllm", {}),
        ("thinking", {}),
        ("cramped", {}),
        ("sglang", {"cache": "prefix caching is off"}),
        ("atom", {"logprobs": "replies hold no logprobs"}),
        ("forced", dict.fromkeys(("sampling", "logprobs", "tools"), "forced acceptance")),
    ],
)
def test_each_probe_that_applies_is_green_and_the_others_say_why_not(run, cell, skipped):
    for name, case in probes(run, cell).items():
        if name in skipped:
            assert (case["verdict"], skipped[name] in case["cause"]) == ("skipped", True)
        else:
            assert (name, case["verdict"], case["gate"]) == (name, "passed", "threshold")
    assert (list(probes(run, cell)), run.status) == (ORDER, 0)


def test_they_run_last_and_on_the_same_start(project, run):
    assert [case["kind"] for case in run.of("vllm")][:3] == ["accuracy", "perf", "probes"]
    assert len(project.starts()) == 6


def test_tools_are_tried_each_way_where_there_is_a_parser(run):
    assert "streamed parallel calls 4/4, long arguments 4/4" in probes(run, "thinking")["tools"]["ladder"]
    assert "the cell sets no tool parser" in probes(run, "vllm")["tools"]["notes"]


def test_the_summary_and_the_terminal_show_each_ladder(project, run):
    ladder = "short 16/16, 512 5/5, 1024 5/5, 2048 5/5, 4096 5/5"
    assert ladder in run.output
    assert ladder in (project.root / "summary.md").read_text().replace("\\", "").partition("### Probes")[2]


def test_only_logprobs_go_into_a_baseline(project, run):
    added = project.servegate("baseline", "add", f"results/{project.id('thinking')}", "--to", "kept")
    assert added.output.count("run 1 of its baseline") == 1
    assert (project.root / "kept" / f"{project.id('thinking')}.json").stat().st_size < 20_000
