from itertools import chain, repeat

import pytest

from servegate.backends.base import Requested
from servegate.backends.launch import ProcessSpec
from servegate.client.endpoint import Dialect
from servegate.record.result import Setting
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Exit
from servegate.serving import readiness
from servegate.serving.readiness import await_sidecar

from support.scripted import HANG
from support.supervised import SIGNATURES, JsonBackend, quiet


def test_ready_is_health_then_the_model_then_one_token(bench):
    health = chain([(503, "")] * 2, repeat((200, "")))
    bench.server.routes["/health"] = lambda: next(health)
    assert bench.ready().endpoint.context_length == 4096
    assert bench.server.asked == ["/health"] * 3 + ["/v1/models", "/v1/completions"]


def test_a_server_with_neither_health_nor_completions_is_asked_through_chat(bench):
    routes = bench.server.routes
    del routes["/health"]
    routes["/v1/chat/completions"] = routes.pop("/v1/completions")
    bench.ready(backend="custom")
    assert bench.server.asked[-1] == "/v1/chat/completions"


def test_an_engine_that_does_not_list_its_model_is_not_asked_to(bench):
    bench.ready(dialect=Dialect(lists_model=False))
    assert "/v1/models" not in bench.server.asked


@pytest.mark.parametrize(
    ("options", "verdict"), [({}, "node"), ({"backend": "custom"}, "config"), ({"instances": []}, "config")]
)
def test_a_wrong_model_on_the_port_fails_at_once(bench, options, verdict):
    bench.server.routes["/v1/models"] = (200, {"data": [{"id": "other"}]})
    fault = bench.refused(**options)
    assert fault.verdict == verdict
    assert "serves other, not m" in fault.cause


def test_a_clean_exit_during_a_blocked_probe_is_a_crash_with_the_tail(bench):
    def die():
        bench.engine.write("goodbye\n")
        bench.engine.ended = Exit(0)
        return HANG

    bench.server.routes["/v1/completions"] = die
    fault = bench.refused()
    assert (fault.verdict, fault.log_tail) == ("crashed", ["goodbye"])


def test_a_fatal_line_ends_the_wait_though_the_process_lingers(bench):
    bench.server.routes["/health"] = (503, "")
    bench.engine.write("ValueError: Free memory is less than desired GPU memory utilization\n")
    assert bench.refused().signature == "vram_taken"


def test_never_ready_is_hung_and_quotes_the_probe_and_the_log(bench):
    bench.server.routes["/health"] = (503, "warming")
    bench.engine.write("\x1b[32m[aiter] waiting for baton release at /jit/lock\x1b[0m\n")
    shown = []
    with pytest.raises(FaultError) as raised:
        bench.supervisor(timeouts={"start": 1.5}).await_ready(shown.append)
    fault = raised.value.fault
    assert fault.verdict == "hung"
    assert "HTTP 503 warming" in fault.evidence
    assert "/jit/lock" in fault.evidence
    assert "compile lock" in fault.advice
    assert shown == ["[aiter] waiting for baton release at /jit/lock"]


def test_an_error_under_http_200_is_not_a_generation(bench, monkeypatch):
    monkeypatch.setattr(readiness, "_FAILING", 0.1)
    bench.server.routes["/v1/completions"] = (200, {"error": "engine dead"})
    fault = bench.refused()
    assert fault.verdict == "crashed"
    assert "engine dead" in fault.evidence


def test_an_address_that_refuses_connections_is_the_callers_fault(bench):
    bench.server.go_away()
    fault = bench.refused([])
    assert fault.verdict == "config"
    assert "Connection refused" in fault.evidence


def test_a_refused_key_is_the_callers_fault_and_is_not_repeated(bench):
    bench.server.routes["/v1/models"] = (401, "bad key sk-hush")
    fault = bench.refused([], key="sk-hush")
    assert fault.verdict == "config"
    assert "sk-hush" not in fault.model_dump_json()


def test_a_proxy_in_the_environment_is_not_used(bench, monkeypatch):
    monkeypatch.setenv("http_proxy", bench.server.url)
    monkeypatch.setenv("no_proxy", "")
    bench.ready()
    assert bench.server.asked[0] == "/health"


def test_the_log_must_prove_what_the_cell_expects(bench):
    bench.engine.write("plugin \x1b[1matom\x1b[0m is activated\n")
    bench.ready(expect_log=["plugin atom is activated"])
    bench.ready([], expect_log=["cannot be checked"])
    fault = bench.refused(expect_log=["plugin atom", "using MTP"])
    assert fault.verdict == "config"
    assert fault.cause.endswith("lacks 'using MTP'")


def test_a_tick_can_end_the_wait(bench):
    bench.server.routes["/health"] = HANG
    with pytest.raises(ZeroDivisionError):
        bench.supervisor().await_ready(quiet, tick=lambda: 1 / 0)


def test_settings_that_the_engine_changed_are_shown(bench):
    asked = Requested(
        block_size=64, memory_fraction=0.88, kv_dtype="auto", prefix_caching=False, max_running=8
    )
    got = {"block_size": 1536, "memory_fraction": 0.88, "kv_dtype": "bf16", "prefix_caching": True}
    settings, changed = bench.ready(engine=JsonBackend(asked, got)).effective()
    assert settings == got | {"context_length": 4096}
    assert changed == {
        "block_size": Setting(requested=64, effective=1536),
        "prefix_caching": Setting(requested=False, effective=True),
    }


def test_a_sidecar_is_awaited_and_named_when_it_dies(bench):
    bench.engine.name = "lmcache"
    await_sidecar(
        bench.engine, ProcessSpec("lmcache", (), {}, f"{bench.server.url}/health", 60), SIGNATURES, quiet
    )
    bench.engine.ended = Exit(1)
    with pytest.raises(FaultError, match="the lmcache sidecar exited with code 1 while starting"):
        await_sidecar(
            bench.engine, ProcessSpec("lmcache", (), {}, f"{bench.server.url}/no", 60), SIGNATURES, quiet
        )
