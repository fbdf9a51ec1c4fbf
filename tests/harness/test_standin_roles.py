"""Stand-in prefill and decode workers, behind the real routers of SGLang and vLLM and a stand-in atomesh."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic, sleep

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from support.standin import STANDIN, engine_env, free_port, read_lines, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the routers are installed only on Linux")

# A folder, as sglang-router asks the hub for the tokenizer of any other name.
MODEL = str(STANDIN)
SUM = "Some words to fill a block of the cache. " * 8 + "Question: What is 17 + 25? Answer:"
ROUTERS = {
    "sglang": "python3 -m sglang_router.launch_router --pd-disaggregation",
    "vllm": "vllm-router --vllm-pd-disaggregation",
    "atom": "atomesh launch --pd-disaggregation --backend atom",
}
COMPUTED = {
    "sglang": ("sglang:realtime_tokens_total", {"mode": "prefill_compute"}),
    "vllm": ("vllm:prompt_tokens_by_source_total", {"source": "local_compute"}),
    "atom": ("atom:prefix_cache_full_tokens_total", {}),
}


def worker(dialect, role, side, **settings):
    connector = {"kv_role": "kv_producer" if role == "prefill" else "kv_consumer"}
    connector |= {"kv_connector": "mooncake", "handshake_port": side} if dialect == "atom" else {}
    argv = ["--kv-transfer-config", json.dumps({"kv_connector": "NixlConnector"} | connector)]
    if dialect == "sglang":
        argv = ["--disaggregation-mode", role, "--disaggregation-bootstrap-port", side]
    env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(side), "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "0.05"}
    return serve(dialect, MODEL, argv=argv, env=env, metrics=1, **settings)


@contextmanager
def routed(dialect, prefill, side, decode):
    port = free_port()
    command = f"""{ROUTERS[dialect]} --host 127.0.0.1 --port {port} --disable-retries
        --prometheus-host 127.0.0.1 --prometheus-port {free_port()} --worker-startup-check-interval 1
        --prefill {prefill.url} {side if dialect == "sglang" else ""} --decode {decode.url}"""
    with subprocess.Popen(command.split(), env=os.environ | engine_env()) as router:
        try:
            url, deadline = f"http://127.0.0.1:{port}", monotonic() + 60
            while not is_ready(url):
                assert router.poll() is None
                assert monotonic() < deadline
                sleep(0.05)
            yield url
        finally:
            router.kill()


def is_ready(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/readiness", timeout=60).ok
    return False


def post(url, timeout=60, **body):
    return requests.post(
        f"{url}/v1/completions", json={"model": MODEL, "prompt": SUM, **body}, timeout=timeout
    )


def computed(server, dialect):
    name, labels = COMPUTED[dialect]
    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.mark.parametrize("dialect", ROUTERS)
def test_decode_answers_from_prefills_kv_and_can_follow_it_down(dialect, tmp_path):
    side, starts = free_port(), tmp_path / "starts"
    with ExitStack() as stack:
        prefill = stack.enter_context(
            worker(dialect, "prefill", side, fault="crash", fault_after=2, starts=starts)
        )
        decode = stack.enter_context(worker(dialect, "decode", free_port(), kv="follow", starts=starts))
        url = stack.enter_context(routed(dialect, prefill, side, decode))
        reply = post(url).json()
        assert "42" in reply["choices"][0]["text"]
        assert (computed(prefill, dialect), computed(decode, dialect)) == (reply["usage"]["prompt_tokens"], 0)
        assert post(url, stream=True).text.endswith("data: [DONE]\n\n")

        assert post(url).status_code >= 500
        assert (prefill.process.wait(60), decode.process.wait(60)) == (1, 1)
        assert "Traceback" in decode.log.read_text()
    assert [entry["role"] for entry in read_lines(starts)] == ["prefill", "decode"] * 2


@pytest.mark.parametrize("dialect", ["vllm", "atom"])
def test_a_decode_worker_that_recomputes_counts_it(dialect):
    with worker(dialect, "decode", free_port(), kv="recompute") as decode:
        reply = post(decode.url, kv_transfer_params={"do_remote_prefill": True}).json()
        assert computed(decode, dialect) == reply["usage"]["prompt_tokens"]


def test_sglangs_workers_wait_for_each_other_and_decode_misses_a_dead_prefill():
    side = free_port()
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": side}
    with (
        worker("sglang", "prefill", side) as prefill,
        worker("sglang", "decode", side, kv="recompute") as decode,
    ):
        for number, alone in enumerate((prefill, decode)):
            with pytest.raises(requests.Timeout):
                post(alone.url, timeout=0.3, bootstrap_room=number, **room)
        assert post(decode.url).status_code == 400

        with routed("sglang", prefill, side, decode) as url:
            assert post(url).json()["usage"]["prompt_tokens"] == computed(decode, "sglang")

        prefill.process.kill()
        assert "Lost connection with prefill" in post(decode.url, bootstrap_room=2, **room).text


@pytest.mark.parametrize(
    ("flag", "status"), [("--policy=random", 0), ("--polic=random", 2), ("--policy=x", 2)]
)
def test_atomesh_reads_the_flags_before_help(flag, status):
    command = [*ROUTERS["atom"].split(), flag, "--help"]
    assert subprocess.run(command, env=os.environ | engine_env(), capture_output=True).returncode == status
