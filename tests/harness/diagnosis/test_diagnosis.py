import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servegate.diagnosis import log, scanner
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.scanner import Prefilter, Scanner
from servegate.runtimes.base import Exit

from support.data import shared_data
from support.scripted import ScriptedInstance
from support.supervised import SIGNATURES

FAULT = "Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f"


@pytest.fixture
def engine(tmp_path):
    return ScriptedInstance(tmp_path / "server.log")


def died(engine, text, code=1, **ending):
    engine.write(text)
    engine.ended = Exit(code, **ending)
    return Diagnosis(engine, SIGNATURES).exit_fault()


def test_nobody_is_sent_to_read_an_empty_log(engine):
    assert "repro.sh" in died(engine, "").advice
    assert died(engine, "goodbye\n").advice == "Read the end of server.log."


def test_real_vllm_with_its_worker_killed_is_explained_by_the_first_cause(engine):
    fault = died(engine, shared_data("vllm-capture", "worker-killed.log").read_bytes(), code=0)
    assert (fault.verdict, fault.signature) == ("crashed", "worker_died")
    assert "died unexpectedly" in fault.evidence


def test_a_healthy_start_of_real_vllm_matches_nothing(engine):
    text = shared_data("vllm-capture", "worker-killed.log").read_bytes()
    engine.write(text[: text.index(b"Worker proc VllmWorker-0 died")])
    found = Scanner(engine.log, SIGNATURES)
    found.scan(final=True)
    assert found.hits == []


@pytest.mark.parametrize(
    ("entry", "text"),
    [pytest.param(e, text, id=text) for e in SIGNATURES if not e.harmless for text in e.match],
)
def test_each_shipped_text_is_found_behind_a_rank_prefix(engine, entry, text):
    fault = died(engine, f"loading\n(Worker_TP3 pid=9) ERROR 07-30 10:00:00 [core.py:1] {text} more\n")
    assert (fault.signature, fault.verdict) == (entry.name, entry.verdict)
    assert fault.deterministic == entry.deterministic


@pytest.mark.parametrize(
    ("name", "found"),
    [
        ("blobs/encoding_k3.py", True),
        ("blobs/tool_declaration_ts.py", True),
        (f"blobs/{'fea0' * 16}", False),
        ("snapshots/9f62e4e/model-00002-of-00096.safetensors", False),
    ],
)
def test_code_that_is_missing_among_the_blobs_is_told_from_a_missing_shard(engine, name, found):
    line = f"FileNotFoundError: [Errno 2] No such file or directory: '/hub/models--org--k3/{name}'\n"
    assert (died(engine, line).signature == "remote_code_behind_links") == found


def test_the_earliest_specific_line_wins_over_echoes_and_later_faults(engine):
    lines = ["EngineDeadError", "HSA_STATUS_ERROR_OUT_OF_RESOURCES", "hipErrorUnknown", FAULT]
    assert died(engine, "\n".join(lines)).signature == "hsa_out_of_resources"


@pytest.mark.parametrize(
    "line",
    [
        '    raise TimeoutError(f"RPC call to {method} timed out.") from e',
        '(EngineCore pid=7) ERROR 07-30 10:00:00 [core.py:15]     f"RPC call to {method} timed out."',
        "[rank0]:     except torch.OutOfMemoryError:",
        "INFO 07-30 10:00:00 [logger.py:40] Received request: prompt: 'why No space left on device?'",
        "WARNING 07-30 10:00:00 [tuner.py:9] skipping a tactic: HIP out of memory",
        "Watchdog timeout (self.watchdog_timeout=300, self.soft=True)",
        "No available shared memory broadcast block found in 60 seconds.",
        "Traceback (most recent call last): timeout error",
    ],
)
def test_a_look_alike_is_not_blamed(engine, line):
    assert died(engine, f"{line}\nbye\n").signature is None


def test_a_cause_is_found_at_the_end_of_a_flood_of_its_look_alikes(engine):
    fault = died(engine, "WARNING skipping a tactic: HIP out of memory\n" * 100_000 + "HIP out of memory\n")
    assert fault.evidence == "HIP out of memory"


def test_a_wrapper_gives_the_exception_that_it_introduces(engine):
    prefix = "(EngineCore pid=7) ERROR 07-30 10:00:00 [core.py:15] "
    lines = [
        "EngineCore failed to start.",
        "Traceback (most recent call last):",
        "    f()",
        "KeyError: 'kda'",
    ]
    assert "KeyError: 'kda'" in died(engine, "".join(f"{prefix}{line}\n" for line in lines)).cause


def test_a_line_that_servers_outlive_counts_only_among_the_last_words(engine):
    missing = "ModuleNotFoundError: No module named 'deep_gemm'\n"
    assert died(engine, missing + "loading\n" * 50, code=139).signature is None
    assert died(engine, missing).verdict == "config"


@pytest.mark.parametrize(
    ("ending", "text", "verdict", "cause"),
    [
        ({"code": 0}, "", "crashed", "exited with code 0"),
        ({"code": 139}, "", "crashed", "SIGSEGV"),
        ({"code": 137, "oom_killed": True}, "EngineDeadError", "crashed", "OOM-killed"),
        ({"code": 127}, "sh: vllm: not found", "config", "not found"),
        ({"code": 126}, "", "config", "not executable"),
        ({"code": 2}, "usage: serve [-h]\nserve: error: too many ranks", "config", "command line"),
        ({"code": 2}, "KV usage: 3%", "crashed", "code 2"),
        ({"code": None, "lost": "the daemon went away"}, FAULT, "node", "daemon went away"),
    ],
)
def test_how_it_ended_counts(engine, ending, text, verdict, cause):
    fault = died(engine, text, **ending)
    assert fault.verdict == verdict
    assert cause in fault.cause


def test_a_huge_dirty_log_is_read_in_flat_memory_and_quoted_clean(engine):
    noise = random.Random(0).randbytes(1 << 20)
    endless = noise.replace(b"\n", b"").replace(b"\r", b"")
    for block in [noise] * 16 + [endless] * 16 + [b"\x1b[31m\x00" + FAULT.encode()] + [endless] * 16:
        engine.write(block)
    tracemalloc.start()
    try:
        fault = died(engine, "\n\x1b[1mlast\x07 words\x1b[0m\n")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    assert FAULT in fault.evidence
    assert fault.log_tail[-1] == "last words"
    assert all(line.isprintable() and len(line) <= log.WIDTH for line in (fault.evidence, *fault.log_tail))


@pytest.mark.parametrize("before", [0, 1, 17, 31, 32, 33])
def test_a_match_across_two_chunks_is_found_once(engine, before):
    engine.write(b"\n" * (scanner._CHUNK - before) + FAULT.encode() + b"\n")
    found = Scanner(engine.log, SIGNATURES)
    found.scan()
    assert [hit.line for hit in found.hits] == [FAULT]


def test_a_line_that_arrives_in_pieces_is_judged_whole(engine):
    found = Scanner(engine.log, SIGNATURES)
    for piece in ("Watchdog timeout (self.watchdog_timeout=3", ", self.soft=True)\n", FAULT[:9], FAULT[9:]):
        engine.write(piece)
        found.scan()
    found.scan()
    assert [hit.line for hit in found.hits] == [FAULT]


@given(st.binary(max_size=40), st.binary(min_size=1, max_size=30), st.binary(max_size=40))
def test_the_sieve_never_misses_a_text(before, text, after):
    assert text in Prefilter([text]).candidates(before + text + after)


def test_the_tail_of_a_hung_engine_is_not_our_own_polling(tmp_path):
    polls = 'INFO:     127.0.0.1:57538 - "GET /metrics HTTP/1.1" 200 OK\n' * 1500
    (file := tmp_path / "server.log").write_text(f"loading\nstep 41\n{polls}")
    assert log.tail(file) == ["loading", "step 41"]
