from itertools import chain, repeat

import pytest

from servegate.backends.base import Requested
from servegate.backends.launch import ProcessSpec
from servegate.client.endpoint import Dialect
from servegate.record.result import Setting
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Exit
from servegate.serving.readiness import await_sidecar

from support.clock import speed_up
from support.scripted import HANG
from support.supervised import SIGNATURES, JsonBackend, quiet

pytestmark = pytest.mark.usefixtures("fast_clock")
CUSTOM = {"backend": "custom", "command": ["serve"]}


def test_ready_is_health_then_the_model_then_one_token(scenario):
    health = chain([(503, "")] * 2, repeat((200, "")))
    scenario.server.routes["/health"] = lambda: next(health)
    assert scenario.ready().endpoint.context_length == 4096
    assert scenario.server.asked == ["/health"] * 3 + ["/v1/models", "/v1/completions"]


def test_a_server_with_neither_health_nor_completions_is_asked_through_chat(scenario):
    routes = scenario.server.routes
    del routes["/health"]
    routes["/v1/chat/completions"] = routes.pop("/v1/completions")
    scenario.ready(**CUSTOM)
    assert scenario.server.asked[-1] == "/v1/chat/completions"


def test_an_engine_that_does_not_list_its_model_is_not_asked_to(scenario):
    scenario.ready(dialect=Dialect(lists_model=False))
    assert "/v1/models" not in scenario.server.asked


@pytest.mark.parametrize(
    ("options", "verdict"), [({}, "node"), (CUSTOM, "config"), ({"instances": []}, "config")]
)
def test_a_wrong_model_on_the_port_fails_at_once(scenario, options, verdict):
    scenario.server.routes["/v1/models"] = (200, {"data": [{"id": "other"}]})
    fault = scenario.refused(**options)
    assert fault.verdict == verdict
    assert "serves other, not m" in fault.cause


def test_a_clean_exit_during_a_blocked_probe_is_a_crash_with_the_tail(scenario):
    def die():
        scenario.engine.write("goodbye\n")
        scenario.engine.ended = Exit(0)
        return HANG

    scenario.server.routes["/v1/completions"] = die
    fault = scenario.refused()
    assert (fault.verdict, fault.log_tail) == ("crashed", ["goodbye"])


def test_a_fatal_line_ends_the_wait_though_the_process_lingers(scenario):
    scenario.server.routes["/health"] = (503, "")
    scenario.engine.write("ValueError: Free memory is less than desired GPU memory utilization\n")
    assert scenario.refused().signature == "vram_taken"


def test_never_ready_is_hung_and_quotes_the_probe_and_the_log(scenario):
    scenario.server.routes["/health"] = (503, "warming")
    scenario.engine.write("\x1b[32m[aiter] waiting for baton release at /jit/lock\x1b[0m\n")
    shown = []
    with pytest.raises(FaultError) as raised:
        scenario.supervisor(timeouts={"start": 7.5}).await_ready(shown.append)
    fault = raised.value.fault
    assert fault.verdict == "hung"
    assert "HTTP 503 warming" in fault.evidence
    assert "/jit/lock" in fault.evidence
    assert "compile lock" in fault.advice
    assert shown == ["[aiter] waiting for baton release at /jit/lock"]


def test_a_port_that_is_not_open_yet_is_no_error_until_the_time_is_up(scenario):
    scenario.server.go_away()
    shown = []
    with pytest.raises(FaultError) as raised:
        scenario.supervisor(timeouts={"start": 7.5}).await_ready(shown.append)
    assert shown == ["waiting for the server, which has logged nothing yet"]
    assert "GET /health: Connection refused" in raised.value.fault.evidence


def test_an_error_under_http_200_is_not_a_generation(scenario, monkeypatch):
    speed_up(monkeypatch, 100)
    scenario.server.routes["/v1/completions"] = (200, {"error": "engine dead"})
    fault = scenario.refused(timeouts={"start": 6000})
    assert fault.verdict == "crashed"
    assert "engine dead" in fault.evidence


def test_an_address_that_refuses_connections_is_the_callers_fault(scenario):
    scenario.server.go_away()
    fault = scenario.refused([])
    assert fault.verdict == "config"
    assert "Connection refused" in fault.evidence


def test_a_refused_key_is_the_callers_fault_and_is_not_repeated(scenario):
    scenario.server.routes["/v1/models"] = (401, "bad key sk-hush")
    fault = scenario.refused([], key="sk-hush")
    assert fault.verdict == "config"
    assert "sk-hush" not in fault.model_dump_json()


def test_the_debug_log_has_each_state_once_and_no_key_or_body(scenario, caplog):
    caplog.set_level("DEBUG", "servegate")
    health = chain([(503, "warming")] * 3, repeat((200, "")))
    scenario.server.routes["/health"] = lambda: next(health)
    scenario.ready(key="sk-hush")
    assert caplog.messages.count("probe: GET /health: HTTP 503") == 1
    assert {"POST /v1/completions: HTTP 200", "the server is ready"} <= set(caplog.messages)
    assert "sk-hush" not in caplog.text
    assert "warming" not in caplog.text


def test_a_proxy_in_the_environment_is_not_used(scenario, monkeypatch):
    monkeypatch.setenv("http_proxy", scenario.server.url)
    monkeypatch.setenv("no_proxy", "")
    scenario.ready()
    assert scenario.server.asked[0] == "/health"


def test_the_log_must_prove_what_the_cell_expects(scenario):
    scenario.engine.write("plugin \x1b[1matom\x1b[0m is activated\n")
    scenario.ready(expect_log=["plugin atom is activated"])
    scenario.ready([], expect_log=["cannot be checked"])
    fault = scenario.refused(expect_log=["plugin atom", "using MTP"])
    assert fault.verdict == "config"
    assert fault.cause.endswith("lacks 'using MTP'")


def test_a_tick_can_end_the_wait(scenario):
    scenario.server.routes["/health"] = HANG
    with pytest.raises(ZeroDivisionError):
        scenario.supervisor().await_ready(quiet, tick=lambda: 1 / 0)


def test_settings_that_the_engine_changed_are_shown(scenario):
    asked = Requested(
        block_size=64, memory_fraction=0.88, kv_dtype="auto", prefix_caching=False, max_running=8
    )
    got = {"block_size": 1536, "memory_fraction": 0.88, "kv_dtype": "bf16", "prefix_caching": True}
    supervisor = scenario.ready(engine=JsonBackend(asked, got))
    assert supervisor.settings == got | {"context_length": 4096}
    assert supervisor.changed_settings == {
        "block_size": Setting(requested=64, effective=1536),
        "prefix_caching": Setting(requested=False, effective=True),
    }


def test_a_sidecar_is_awaited_and_named_when_it_dies(scenario):
    scenario.engine.name = "lmcache"
    await_sidecar(
        scenario.engine,
        ProcessSpec("lmcache", (), {}, f"{scenario.server.url}/health", 300),
        SIGNATURES,
        quiet,
    )
    scenario.engine.ended = Exit(1)
    with pytest.raises(FaultError, match="the lmcache sidecar exited with code 1 while starting"):
        await_sidecar(
            scenario.engine,
            ProcessSpec("lmcache", (), {}, f"{scenario.server.url}/no", 300),
            SIGNATURES,
            quiet,
        )
