"""Each fault of a server, with its verdict. Real containers and the fake runtime are both held to it."""

from support.project import POINT, SUMS

TWO_POINTS = {"short": POINT | {"concurrency": [2, 4]}}
GPU_FAULT = "Memory access fault by GPU node-4 (Agent handle: 0x1) on address 0x7f. Reason: Unknown."

EXPECTED = [
    ("exit_start", ["crashed", "crashed"], "HIP out of memory"),
    ("never_ready", ["hung"], "timeouts.start"),
    ("unknown_flag", ["config"], "unrecognized arguments: --no-such-flag"),
    ("wrong_model", ["node"], "acme/tiny"),
    ("in_accuracy", ["crashed", "crashed"], "Memory access fault by GPU node-4"),
    ("in_perf", ["crashed", "crashed"], "servegate repro"),
    ("freeze", ["hung", "hung"], "servegate repro"),
    ("error_event", ["invalid"], "failed"),
    ("oom", ["crashed"], "memory"),
    ("stubborn", ["passed"], ""),
    ("known", ["known_failure"], "known failure"),
    ("not_the_known", ["config"], "--no-such-flag"),
    ("mended", ["passed"], ""),
    ("healthy", ["passed"], ""),
]


def cells(cell):
    return {
        "exit_start": cell(
            perf=TWO_POINTS,
            standin={"fault": "exit_start", "fault_line": "torch.OutOfMemoryError: HIP out of memory"},
        ),
        "never_ready": cell(standin={"fault": "never_ready"}, timeouts={"start": 3}),
        "unknown_flag": cell(args={"--no-such-flag": 1}),
        "wrong_model": cell(standin={"fault": "wrong_model"}),
        "in_accuracy": cell(
            accuracy={"sums": SUMS}, standin={"fault": "crash", "fault_after": 8, "fault_line": GPU_FAULT}
        ),
        "in_perf": cell(perf=TWO_POINTS, standin={"fault": "crash", "fault_after": 3}),
        "freeze": cell(perf=TWO_POINTS, standin={"fault": "freeze", "fault_after": 3}, timeouts={"stall": 3}),
        "error_event": cell(standin={"fault": "error_event", "fault_after": 3}),
        "oom": cell(standin={"fault": "oom", "fault_after": 3}, memory_gb=0.15),
        "stubborn": cell(standin={"fault": "ignore_sigterm"}, timeouts={"stop": 2}),
        "known": cell(
            standin={"fault": "crash", "fault_after": 3, "fault_line": GPU_FAULT},
            known_failure={"verdict": "crashed", "signature": "Memory access fault"},
        ),
        "not_the_known": cell(
            args={"--no-such-flag": 1}, known_failure={"verdict": "crashed", "signature": "x"}
        ),
        "mended": cell(known_failure={"verdict": "crashed", "signature": "Memory access fault"}),
        "healthy": cell(),
    }


def assert_explained(project, run, cell, verdicts, says):
    first = run.of(cell)[0]
    assert run.verdicts(cell) == verdicts
    assert first.status == {"passed": "passed", "known_failure": "skipped"}.get(verdicts[0], "error")
    assert says in first.text
    assert len(first.text.splitlines()) < 50
    assert not (project.results / project.id(cell) / "attempts").exists()


def assert_recorded(project, run):
    """A crash has no score, a hang keeps the engine's metrics, and a passing cell's oddities are noted."""
    assert "score" not in run.of("in_accuracy")[0].properties
    saved = (project.results / project.id("freeze") / "hang").iterdir()
    assert any("vllm:num_requests_running" in path.read_text() for path in saved)
    assert any("ignored SIGTERM" in note for note in project.result("stubborn")["notes"])
    assert "no longer occurs" in run.output
