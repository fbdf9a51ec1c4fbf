import socket
import ssl
import time

import pytest
import trustme

from support.points import RecordingWatch, run_point, server_problems
from support.raw_server import event, scripted, token, usage


def with_length(exchange):
    exchange.whole(b"".join(exchange.events()))


def until_close(exchange):
    exchange.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(exchange.events()))
    exchange.close_connection = True


def never_closing(exchange):
    exchange.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + b"".join(exchange.events()))


def closing_unannounced(exchange):
    exchange.stream()
    exchange.close_connection = True


def byte_by_byte(exchange):
    exchange.stream([bytes([byte]) for byte in token("日本") + b"".join(exchange.events())])


def in_two_chunks(exchange):
    exchange.stream([token("a" * (1 << 20)), token(" b c d", "length"), usage(64, 4)])


@pytest.mark.parametrize(
    "script", [with_length, until_close, never_closing, closing_unannounced, byte_by_byte, in_two_chunks]
)
def test_every_framing_is_read_and_nothing_is_sent_twice(tmp_path, script):
    with scripted(script) as server:
        perf = run_point(server.url, tmp_path, requests=12)
    assert server_problems(perf) == []
    assert (perf.output_tokens, len(server.bodies)) == (48, 12)


def test_a_reply_in_one_piece_has_no_tpot(tmp_path):
    with scripted(with_length) as server:
        perf = run_point(server.url, tmp_path)
    assert "mean_tpot_ms" not in perf.metrics
    assert "6 of 6 replies came in one piece" in perf.notes[-1]


def test_after_a_warmup_each_stream_keeps_one_connection(tmp_path):
    with scripted() as server:
        perf = run_point(server.url, tmp_path, warmup=2, requests=20)
    assert len(server.peers) == 2 + 2
    assert perf.metrics["mean_connect_ms"] > 0


@pytest.mark.parametrize("script", [with_length, closing_unannounced])
def test_many_streams_without_a_warmup_lose_no_request(tmp_path, script):
    with scripted(script) as server:
        perf = run_point(server.url, tmp_path, streams=20, requests=80)
    assert (server_problems(perf), perf.requests, len(server.bodies)) == ([], 80, 80)


@pytest.mark.parametrize(("script", "reused"), [(with_length, True), (closing_unannounced, False)])
def test_first_replies_that_outlast_the_spare_connections_lose_no_request(tmp_path, script, reused):
    def slow_at_first(exchange):
        time.sleep(4.2 if len(server.bodies) <= 20 else 0)
        script(exchange)

    with scripted(slow_at_first) as server:
        perf = run_point(server.url, tmp_path, streams=20, requests=60)
    assert (server_problems(perf), perf.requests, len(server.bodies)) == ([], 60, 60)
    # One connection is spent on seeing whether it stays open.
    assert len(server.peers) <= 21 if reused else len(server.peers) > 21


def test_a_server_may_close_idle_connections_while_the_window_opens(tmp_path):
    with scripted(idle_timeout=1) as server:
        perf = run_point(
            server.url, tmp_path, warmup=2, watch=RecordingWatch(on_measuring=lambda: time.sleep(1.2))
        )
    assert (server_problems(perf), len(server.bodies)) == ([], 8)


def dropped(exchange):
    exchange.close_connection = True


def cut_short(exchange):
    exchange.stream(end=False)
    exchange.close_connection = True


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (dropped, "without a reply"),
        (cut_short, "in the middle of its reply"),
        (lambda exchange: exchange.whole(b"busy", 503), "HTTP 503: busy"),
        (lambda exchange: exchange.stream([token(), event(error="dead")], end=False), "dead"),
        (lambda exchange: exchange.wfile.write(b"hello\r\n"), "not valid HTTP"),
    ],
)
def test_a_failed_request_is_counted_and_not_retried(tmp_path, fault, error):
    with scripted(lambda exchange: fault(exchange) if exchange.number == 5 else exchange.stream()) as server:
        perf = run_point(server.url, tmp_path, warmup=2)
    assert (perf.requests, perf.failed_requests, len(server.bodies)) == (6, 1, 8)
    assert perf.problems[0].startswith("1 of 6 requests failed")
    assert error in perf.problems[0]


def test_a_failure_in_the_warmup_is_a_problem(tmp_path):
    with scripted(lambda exchange: exchange.stream() if exchange.number else dropped(exchange)) as server:
        perf = run_point(server.url, tmp_path, warmup=2)
    assert perf.problems[0].startswith("1 of 2 warm-up requests failed")


def test_it_gives_up_on_a_server_that_fails_everything(tmp_path):
    with scripted(lambda exchange: exchange.whole(b"no", 500)) as server:
        perf = run_point(server.url, tmp_path, requests=5000)
    assert perf.failed_requests == len(server.bodies) < 500
    assert "were not sent" in perf.problems[0]
    assert not [name for name in perf.metrics if "ttft" in name or "tok_s" in name]


def test_a_port_that_refuses_gives_failed_requests(tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        perf = run_point(f"http://127.0.0.1:{ours.getsockname()[1]}", tmp_path)
    assert perf.failed_requests == 6
    assert "cannot connect" in perf.problems[0]


@pytest.mark.parametrize("prompts", ["token_ids", "text"])
def test_an_echoed_key_reaches_no_record(tmp_path, prompts):
    def refuse(exchange):
        exchange.whole(b"x" * 270 + exchange.headers["Authorization"].encode(), 401)

    with scripted(refuse) as server:
        perf = run_point(server.url, tmp_path, api_key="sk-secret-" + "0" * 40, prompts=prompts)
    assert perf.failed_requests
    assert "Bearer ***" in perf.problems[0]
    assert "sk-" not in perf.model_dump_json() + (tmp_path / perf.requests_file).read_text()


@pytest.mark.parametrize("prompts", ["token_ids", "text"])
def test_a_server_that_fails_every_prompt_of_token_ids_gets_a_hint(tmp_path, prompts):
    with scripted(lambda exchange: exchange.whole(b"not a string", 422)) as server:
        perf = run_point(server.url, tmp_path, prompts=prompts)
    assert ("`prompts: text`" in perf.problems[0]) == (prompts == "token_ids")


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", None])
def test_https_under_a_path_needs_a_trusted_certificate(tmp_path, monkeypatch, variable):
    authority, tls, seen = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), set()
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))

    def script(exchange):
        seen.add((exchange.path, exchange.headers["Authorization"]))
        exchange.stream()

    with scripted(script, tls=tls) as server:
        perf = run_point(server.url + "/team/a", tmp_path, api_key="key")
    if variable:
        assert (server_problems(perf), seen) == ([], {("/team/a/v1/completions", "Bearer key")})
    else:
        assert "certificate verify failed" in perf.problems[0]
        assert not seen
