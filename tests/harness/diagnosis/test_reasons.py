"""The diagnosis by a log's structure. The logs here are model-written, unless they are captures."""

import math
import re

import pytest

from servegate.catalog.cell import KnownFailure
from servegate.config.site import Site
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.scanner import Scanner
from servegate.diagnosis.signatures import load_signatures
from servegate.record.result import Outcome
from servegate.runner.faults import is_known, worth_retrying
from servegate.runtimes.base import Exit

from support.data import shared_data
from support.scripted import ScriptedInstance
from support.supervised import SIGNATURES

DIED = "(EngineCore pid=2) ERROR 03-01 10:00:00 [core.py:1] Worker proc VllmWorker-1 died unexpectedly"
HANDLING = "During handling of the above exception, another exception occurred:"
MODEL = "vllm/model_executor/models/m.py:__init__"
CONFIG = "vllm/config/model.py:__post_init__"
KERNEL = "aiter/fused_moe.py:fused_moe"


def traceback(exception, where=MODEL):
    path, function = where.split(":")
    frame = f'  File "/opt/{path}", line 1, in {function}'
    return ["Traceback (most recent call last):", frame, "    step()", *exception.split("\n")]


def worker(lines, rank=0, level="ERROR"):
    return [f"(Worker_TP{rank} pid=1{rank}) {level} 03-01 10:00:00 [x.py:1] {line}" for line in lines]


def sglang(text, rank=0):
    return f"[2026-03-01 10:00:00 TP{rank}] {text}"


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(lines, code=1, *, serving=False, signatures=SIGNATURES):
        engine = ScriptedInstance(tmp_path / "server.log")
        engine.log.unlink(missing_ok=True)
        diagnosis = Diagnosis(engine, signatures)
        if serving:
            diagnosis.mark_ready(0)
        engine.write("\n".join([*lines, ""]))
        if code is None:
            return diagnosis.hang("silent", "no probe", "Wait longer.")
        engine.ended = Exit(code)
        return diagnosis.exit_fault()

    return diagnose


def outcome(fault):
    return Outcome.model_construct(verdict=fault.verdict, cause=fault.cause, fault=fault)


@pytest.mark.parametrize(
    ("exception", "where", "verdict"),
    [
        ("ValueError: 'x' lacks a draft", "vllm/config/speculative.py:__post_init__", "config"),
        ("AssertionError: chunks outgrow pages", "sglang/srt/server_args.py:check_server_args", "config"),
        ("ValueError: Selected backend X is not valid for this configuration.", MODEL, "config"),
        ("ValueError: No room for the cache. Try increasing `gpu_memory_utilization`", MODEL, "config"),
        ("AssertionError: MLA needs 16 heads. Try another tensor_parallel_size.", KERNEL, "config"),
        ("huggingface_hub.errors.HFValidationError: Repo id must be in the form", MODEL, "config"),
        ("KeyError: 'invalid tool call parser: x (chose from { a,b })'", MODEL, "config"),
        ("AssertionError: 7168 is not divisible by 6", MODEL, "config"),
        ("AssertionError: One of GPU archs of ['gfx1201'] is invalid or not supported", KERNEL, "config"),
        ("RuntimeError: index.json references 3 shard file(s) missing (incomplete download?)", MODEL, "node"),
        ("ValueError: rpc_port at 30236 is not available in 30 seconds.", MODEL, "node"),
        ("RuntimeError: Did not receive response from front-end process within 5 minutes", MODEL, "hung"),
        ("AttributeError: 'NoneType' object has no attribute 'x'", CONFIG, "crashed"),
        ("ValueError: too many values to unpack (expected 2)", CONFIG, "crashed"),
        ("AssertionError", "sglang/srt/server_args.py:check_server_args", "config"),
        ("AssertionError", MODEL, "crashed"),
        ("AssertionError: dp_metadata should not be None when dp_size > 1", MODEL, "crashed"),
        ("RuntimeError: rocBLAS error: unknown failure in attention backend", MODEL, "crashed"),
        ("ValueError: Unknown format code 'd' for object of type 'float'", MODEL, "crashed"),
        ("RuntimeError: NCCL error: unhandled cuda error", "vllm/runner.py:capture_model", "crashed"),
        ("KeyError: \"Reasoning parser 'x' not found. Available parsers: a, b\"", MODEL, "config"),
        ("TypeError: SpeculativeConfig.__init__() got an unexpected keyword argument 'n'", CONFIG, "config"),
        ("TypeError: MoEConfig.__init__() got an unexpected keyword argument 'n'", MODEL, "crashed"),
        ("ValueError: Odd shape. This can be caused by too large tensor parallel size.", MODEL, "config"),
        ("AssertionError: MXFP4 quantization requires gfx950", MODEL, "config"),
        ("TypeError: f() got an unexpected keyword argument 'tp_size'", MODEL, "crashed"),
        ("RuntimeError: Unsupported dtype for this kernel", KERNEL, "crashed"),
        ("RuntimeError: The size of tensor a (8) must match the size of tensor b (4)", MODEL, "crashed"),
        ("ImportError: cannot import name 'gemm' from partially initialized module 'vllm'", MODEL, "crashed"),
        ("ImportError: cannot import name 'gemm' from 'aiter'", MODEL, "config"),
        ("AttributeError: module 'aiter' has no attribute 'gemm'", MODEL, "config"),
        ("KeyError: 'NewForCausalLM'", MODEL, "config"),
        ("ValueError: compressed-tensors is not supported here", MODEL, "config"),
        ("NotImplementedError: fp8 is not supported on ROCm", "vllm/layers/moe.py:forward", "config"),
        ("RuntimeError: HIP error: invalid argument", "torch/cuda/__init__.py:set_device", "node"),
        ("RuntimeError: HIP error: invalid argument", KERNEL, "crashed"),
        ("PermissionError: [Errno 13] Permission denied: '/root/.cache'", MODEL, "node"),
        ("OSError: [Errno 116] Stale file handle", CONFIG, "node"),
        ("RuntimeError: CUDA unknown error - this may be due to the environment", MODEL, "node"),
        ("socket.gaierror: [Errno -2] Name or service not known", MODEL, "node"),
        ("RuntimeError: NCCL error: internal error - please report this issue", MODEL, "node"),
        ("RuntimeError: Failed to infer device type, please set VLLM_LOGGING_LEVEL=DEBUG", MODEL, "node"),
        ("TimeoutError: Timed out waiting for engine core processes to start.", MODEL, "hung"),
    ],
)  # fmt: skip
def test_the_kind_of_an_exception_tells_whose_fault_it_is(diagnose, exception, where, verdict):
    fault = diagnose(worker(["WorkerProc failed to start.", *traceback(exception, where)]))
    assert fault.verdict == verdict
    assert exception in fault.cause
    assert worth_retrying(outcome(fault)) == (verdict != "config")


@pytest.mark.parametrize(
    ("own", "reserved", "where", "verdict"),
    [
        (280, 1, MODEL, "config"),
        (280, 1, KERNEL, "crashed"),
        (40, 1, MODEL, "node"),
        (130, 154, KERNEL, "crashed"),
    ],
)
def test_a_full_gpu_at_start_is_judged_by_who_filled_it(diagnose, own, reserved, where, verdict):
    error = (
        "torch.OutOfMemoryError: HIP out of memory. GPU 0 has a total capacity of 287.98 GiB of which "
        f"0 bytes is free. Of the allocated memory {own}.10 GiB is allocated by PyTorch, "
        f"and {reserved}.00 GiB is reserved by PyTorch but unallocated."
    )
    assert diagnose(traceback(error, where)).verdict == verdict


def test_a_failed_capture_is_judged_by_the_exception_behind_it(diagnose):
    outer = traceback("Exception: Capture cuda graph failed: x\nPlease set --mem-fraction-static lower")
    assert diagnose([*traceback("KeyError: 3"), HANDLING, *outer]).signature == "graph_capture"
    assert diagnose([*traceback("ImportError: undefined symbol: f"), HANDLING, *outer]).verdict == "config"


def test_a_timeout_after_a_worker_died_is_no_hang(diagnose):
    late = traceback("TimeoutError: RPC call to execute_model timed out.")
    assert diagnose([DIED, *late], serving=True).signature == "worker_died"
    assert diagnose([*late, DIED], serving=True).verdict == "hung"


@pytest.mark.parametrize(
    "exception",
    ["ValueError: fp8 is not supported", "AttributeError: module 'vllm.envs' has no attribute 'X'"],
)
def test_a_refusal_by_a_server_that_was_ready_is_a_crash(diagnose, exception):
    assert diagnose(traceback(exception), serving=True).verdict == "crashed"


def test_a_validation_error_is_told_by_its_reason(diagnose):
    error = "pydantic.ValidationError: 1 validation error for CacheConfig\nblock_size\n  Input should be 16"
    fault = diagnose([f"(APIServer pid=1) {line}" for line in traceback(error)])
    assert (fault.verdict, fault.deterministic) == ("config", True)
    assert "block_size Input should be 16" in fault.cause


def test_interleaved_ranks_are_kept_apart_and_a_lost_peer_is_no_cause(diagnose):
    ranks = [
        worker(["WorkerProc failed to start.", *traceback(exception)], rank)
        for rank, exception in enumerate(["RuntimeError: Connection closed by peer", "kernels.Odd: no tile"])
    ]
    fault = diagnose([line for pair in zip(*ranks, strict=True) for line in pair])
    assert "kernels.Odd: no tile" in fault.cause


@pytest.mark.parametrize(
    "caught",
    [
        worker(traceback("ImportError: No module named 'x'"), level="WARNING"),
        worker(traceback("ImportError: No module named 'x'")) + worker(["Loading weights"], level="INFO"),
        [sglang("Failed to load x, falling back"), *traceback("OSError: [Errno 13] Permission denied")],
        ["Exception ignored in: <function __del__>", *traceback("OSError: [Errno 5] Input/output error")],
    ],
)
def test_a_traceback_that_the_server_outlived_is_not_the_cause(diagnose, caught):
    fault = diagnose([*caught, DIED])
    assert (fault.verdict, fault.signature, fault.evidence) == ("crashed", "worker_died", DIED)


@pytest.mark.parametrize(
    "before",
    [sglang("Ignore import error when loading x"), "WARNING 03-01 10:00:00 [x.py:1] failed, skipping"],
)
def test_a_notice_does_not_excuse_the_traceback_that_ends_the_log(diagnose, before):
    assert "KeyError: 'kda'" in diagnose([before, *traceback("KeyError: 'kda'")]).cause


def test_of_a_chain_a_handled_refusal_does_not_count_and_a_handled_fault_does(diagnose):
    def chain(first):
        return diagnose([*traceback(first), "", HANDLING, "", *traceback("KeyError: 'kda'")])

    assert chain("ModuleNotFoundError: No module named 'x'").verdict == "crashed"
    assert chain("OSError: [Errno 28] No space left on device").verdict == "node"


def test_native_code_is_cited_for_what_it_said_before_it_went(diagnose):
    said = "python: gemm.cu:9: void run(): Assertion `k % 64 == 0' failed."
    assert said in diagnose([said, "Fatal Python error: Aborted", DIED]).evidence


@pytest.mark.parametrize("end", ["Fatal Python error: Aborted", DIED])
def test_a_native_stack_does_not_hide_the_error_above_it(diagnose, end):
    stack = [f"frame #{number}: c10::Error::Error() + 0x9c (0x7f in libc10.so)" for number in range(60)]
    assert (
        "launch failure"
        in diagnose(["  what():  HIP error: unspecified launch failure", *stack, end]).evidence
    )


def test_a_failed_build_is_not_taken_for_the_missing_module_that_began_it(diagnose):
    missing = traceback("ModuleNotFoundError: No module named 'module_moe'")
    fault = diagnose([*missing, HANDLING, *traceback("SystemExit: [aiter] build [module_moe] failed")])
    assert fault.verdict == "crashed"
    assert "build [module_moe] failed" in fault.cause


def test_a_triton_error_is_cited_for_the_words_after_its_source(diagnose):
    error = "triton.CompilationError: at 9:0:\n" + "    x = 1\n" * 9 + "^\nno such type"
    assert "at 9:0: no such type" in diagnose(worker(traceback(error))).cause


def test_a_worker_that_left_a_reason_is_not_said_to_have_left_none(diagnose):
    fault = diagnose(["LLVM ERROR: Cannot select: intrinsic", DIED])
    assert "LLVM ERROR" in fault.cause
    assert "no known reason" not in fault.advice


def test_the_first_failure_is_found_far_before_the_end(diagnose):
    lines = ["Process ModelRunner0/8:", *traceback("KeyError: 'kda'"), DIED, *["x" * 999] * 3000]
    assert "KeyError: 'kda'" in diagnose(lines).cause


@pytest.mark.parametrize(
    "signature", ["engine_start_failed", "EngineCore failed to start", "KeyError: 'kda'"]
)
def test_a_known_failure_may_name_the_echo_or_the_exception(diagnose, signature):
    lines = worker(["WorkerProc hit an exception.", *traceback("KeyError: 'kda'")])
    fault = diagnose([*lines, "(EngineCore pid=2) ERROR 03-01 10:00:00 [x.py:1] EngineCore failed to start."])
    assert is_known(outcome(fault), KnownFailure.model_construct(verdict="crashed", signature=signature))


def test_a_site_signature_wins_over_an_exception_that_has_none(diagnose, tmp_path):
    (tmp_path / "site.yaml").write_text(
        "- {name: fabric, match: link is down, verdict: node, cause: no link}"
    )
    signatures = load_signatures(Site(signatures=(tmp_path / "site.yaml",)))
    lines = worker(["WorkerProc failed to start.", *traceback("KeyError: 3"), "the link is down"])
    assert diagnose(lines, signatures=signatures).signature == "fabric"


def test_a_hang_cites_what_it_waits_for_behind_any_number_of_notices(diagnose):
    notices = worker(["No available shared memory broadcast block found in 60 seconds."] * 99, 1, "INFO")
    fault = diagnose([sglang("waiting for baton release at /jit/lock"), *notices], None)
    assert fault.verdict == "hung"
    assert "/jit/lock" in fault.evidence
    assert fault.advice.startswith("It was waiting for a compile lock")


def test_a_wait_that_ended_is_not_blamed_for_a_hang(diagnose):
    lines = ["waiting for baton release at /jit/lock", "Load weight end.", "Capture graph begin."]
    fault = diagnose(map(sglang, lines), None)
    assert "lock" not in fault.evidence + fault.advice


def test_a_silence_after_a_rank_failed_is_that_failure(diagnose):
    fault = diagnose(
        ["Process Rank3:", *traceback("torch.OutOfMemoryError: HIP out of memory.", KERNEL)], None
    )
    assert (fault.verdict, fault.signature) == ("crashed", "gpu_out_of_memory")


@pytest.mark.parametrize(
    "line",
    [
        sglang("The memory capacity is unbalanced. Some GPUs may be occupied by other processes."),
        "[rank0]:E0301 10:00:00.1 9 select_algorithm.py:1] HIP out of memory. Ignoring this choice.",
        sglang("Could not write the tuning cache: [Errno 28] No space left on device"),
        sglang("Address already in use, trying the next port"),
        "clang++: error: argument unused during compilation: '-mllvm'",
        "rocm-smi: error: unrecognized arguments: --showtopo2",
        sglang("Capture cuda graph failed for bs=512, falling back to eager"),
        sglang("Metrics exporter died unexpectedly, restarting it"),
        sglang("Making RPC call to the master"),
        sglang("env: HSA_DISABLE_MEMORY_VIOLATION_CHECK=0"),
        "2026-03-01T10:00:00Z  WARN router: a worker died unexpectedly",
        '0:     log("EngineCore failed to start")',
        sglang("Receive: obj=GenerateReqInput(text='what is Fatal Python error: Aborted?')"),
    ],
)
def test_a_line_that_servers_live_through_does_not_end_one(tmp_path, line):
    (tmp_path / "server.log").write_text(f"{line}\n")
    scanner = Scanner(tmp_path / "server.log", SIGNATURES)
    scanner.scan(final=True)
    assert scanner.hits == []


def test_real_sglang_that_is_killed_while_loading_is_not_blamed_for_imports_that_it_skipped(diagnose):
    text = shared_data("sglang-capture", "startup.log").read_text()
    fault = diagnose([text[: text.index("'torchaudio'")] + "'torchaudio'"], 137)
    assert (fault.verdict, fault.signature) == ("crashed", None)


def test_real_sglang_with_its_scheduler_killed_says_so(diagnose):
    fault = diagnose([shared_data("sglang-capture", "scheduler-killed.log").read_text()], 137, serving=True)
    assert "killed by SIGKILL" in fault.cause
    assert "OOM killer in `dmesg`" in fault.advice
    assert "shut itself down" in fault.cause


def test_a_server_that_is_killed_from_outside_points_to_the_oom_killer(diagnose):
    fault = diagnose([sglang("Load weight begin.")], 137)
    assert "was killed by SIGKILL, exit code 137" in fault.cause
    assert "OOM killer in `dmesg`" in fault.advice


@pytest.mark.parametrize(
    "farewell", ["Received sigquit from a child process.", "kill_process_tree called: include_parent=True"]
)
def test_sglang_that_kills_itself_after_an_exception_is_not_said_to_be_killed(diagnose, farewell):
    fault = diagnose([*traceback("KeyError: 'kda'"), sglang(farewell)], 137)
    assert "KeyError: 'kda'" in fault.cause
    assert "shut itself down while starting" in fault.cause
    assert not re.search("SIGKILL|137|dmesg", fault.cause + fault.advice)


@pytest.mark.parametrize("serving", [False, True])
def test_only_a_server_that_was_ready_is_said_to_live_on(tmp_path, serving):
    engine = ScriptedInstance(tmp_path / "server.log")
    diagnosis = Diagnosis(engine, SIGNATURES)
    if serving:
        diagnosis.mark_ready(0)
    engine.write("serve: error: unrecognized arguments: --x\n")
    cause = diagnosis.fatal_line_fault().cause
    assert ("its process still runs" in cause, "never became ready" in cause) == (serving, not serving)


@pytest.mark.parametrize(
    ("said", "exception", "verdict"),
    [
        ("[AITER] fail to call hipIpcGetMemHandle", "RuntimeError: HIP error: invalid argument", "node"),
        ("NCCL WARN no socket interface found", "RuntimeError: NCCL error: invalid usage", "node"),
        ("h:1:1 [0] NCCL WARN Duplicate GPU detected", "RuntimeError: NCCL error: invalid usage", "config"),
        ("error: cannot write the cache: Permission denied", "KeyError: 'kda'", "crashed"),
    ],
)  # fmt: skip
def test_what_a_library_printed_decides_only_where_the_exception_is_vague(diagnose, said, exception, verdict):
    fault = diagnose([said, *worker(["WorkerProc failed to start.", *traceback(exception)])])
    assert fault.verdict == verdict
    assert said in fault.evidence


def test_a_model_whose_code_cannot_be_imported_is_not_a_refused_one(diagnose):
    inner = [*traceback("RuntimeError: Error raised in subprocess:"), *traceback("NameError: name 'kda'")]
    outer = (
        "ValidationError: 1 validation error for ModelConfig\n  Value error, ['X'] failed to be inspected."
    )
    fault = diagnose([*worker(inner), *traceback(outer)])
    assert fault.verdict == "crashed"
    assert "NameError" in fault.cause


@pytest.mark.parametrize(
    ("lines", "lost"),
    [
        ([sglang("Capture cuda graph failed for bs=512")], False),
        (["Capture cuda graph failed for bs=512"], False),
        ([sglang("The exporter died unexpectedly")], False),
        ([sglang("Capture cuda graph failed for bs=512", 1)], True),
        (["Memory access fault by GPU node-4"], True),
        (["Process Rank1:", *traceback("Exception: Capture cuda graph failed: x")], True),
        (["[2026-03-01 10:00:00] Subprocess scheduler_1 crashed with exit code -9"], True),
    ],
)
def test_a_start_outlives_a_look_alike_and_not_the_loss_of_a_rank(tmp_path, lines, lost):
    engine = ScriptedInstance(tmp_path / "server.log")
    engine.write("\n".join([*lines, *(sglang(f"Loading shard {number}") for number in range(3)), ""]))
    diagnosis = Diagnosis(engine, SIGNATURES)
    diagnosis.scanner.scan(final=True)
    assert diagnosis.scanner.hits
    assert diagnosis.has_fatal_line(math.inf) == lost


@pytest.mark.parametrize(
    ("after", "code", "signature"),
    [
        (["Tip: try --help"] * 9, 2, "unknown_flag"),
        (["run.sh: the server failed"] * 9, 1, "unknown_flag"),
        (
            traceback("subprocess.CalledProcessError: Command 'x' returned non-zero exit status 2."),
            1,
            "unknown_flag",
        ),
        ([], None, "unknown_flag"),
        ([sglang("Load weight begin.")], None, None),
        (traceback("KeyError: 'kda'"), 1, None),
    ],
)
def test_a_refused_flag_counts_where_it_ended_the_start(diagnose, after, code, signature):
    fault = diagnose(["usage: x [-h]", "x: error: unrecognized arguments: --y", *after], code)
    assert fault.signature == signature
    assert signature is None or "--y" in fault.evidence


@pytest.mark.parametrize(("code", "verdict"), [(None, "hung"), (139, "crashed")])
@pytest.mark.parametrize(
    "harmless",
    [
        [
            *traceback("ModuleNotFoundError: No module named 'deep_ep'"),
            sglang("Init torch distributed begin."),
        ],
        traceback("PermissionError: [Errno 13] Permission denied", "vllm/usage/usage_lib.py:_write_to_file"),
        ["Exception in thread Thread-1:", *traceback("OSError: [Errno 30] x"), sglang("Load weight begin.")],
    ],
)
def test_a_harmless_traceback_is_not_blamed_for_a_later_hang_or_segfault(diagnose, harmless, code, verdict):
    assert diagnose(harmless, code).verdict == verdict


def test_a_segfault_outranks_a_logged_exception_and_not_an_uncaught_one(diagnose):
    segfault = "Fatal Python error: Segmentation fault"
    assert (
        diagnose([*worker(traceback("TimeoutError")), segfault], 139, serving=True).signature
        == "native_abort"
    )
    assert diagnose([*traceback("ValueError: fp8 is not supported"), segfault], 139).verdict == "config"


@pytest.mark.parametrize("logged", [list, worker])
@pytest.mark.parametrize("prefix", ["0: ", " 3: ", "[default0]:", "2026-03-01T10:00:00.{:09}Z "])
def test_a_launchers_prefix_does_not_hide_a_traceback(diagnose, prefix, logged):
    lines = logged(traceback("pydantic.ValidationError: 1 validation error for CacheConfig\nblock_size"))
    fault = diagnose(prefix.format(number) + line for number, line in enumerate(lines))
    assert fault.verdict == "config"
    assert "CacheConfig block_size" in fault.cause
