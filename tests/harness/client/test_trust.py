"""Every client must reach the server that the readiness probes reached."""

import ssl

import pytest
import trustme

from servegate.client.client import Client
from servegate.client.endpoint import Endpoint
from servegate.client.reply import RequestError
from servegate.errors import InputError
from servegate.gates.accuracy.client import EvalClient
from servegate.gates.accuracy.measurement import LmEvalJob
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.verdict import FaultError

from support.quiet_watch import QuietWatch
from support.raw_server import scripted
from support.standin import free_port

BODY = {"model": "m", "prompt": "a b", "max_tokens": 2}


def probe(endpoint):
    Client(endpoint).request("/v1/completions", 60, BODY)


def quick_check(endpoint):
    Client(endpoint).complete(BODY, QuietWatch())


def evaluation(endpoint):
    job = LmEvalJob(spec=AccuracyTask(task="gsm8k"), name="gsm8k", data=None, output=".")
    EvalClient(job, endpoint, beat=lambda: None, answered=lambda *_: None).run([BODY])


@pytest.fixture
def server(tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with scripted(lambda exchange: exchange.stream(), tls=tls) as server:
        yield server


@pytest.mark.parametrize("client", [probe, quick_check, evaluation])
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_each_client_trusts_a_named_authority_and_ignores_a_proxy(
    server, tmp_path, monkeypatch, client, variable
):
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    client(Endpoint(server.url, "m"))
    assert len(server.bodies) == 1


@pytest.mark.parametrize("client", [probe, quick_check, evaluation])
def test_no_client_trusts_an_unknown_authority(server, client):
    with pytest.raises((OSError, RequestError, FaultError)):
        client(Endpoint(server.url, "m"))
    assert not server.bodies


def test_a_missing_bundle_is_named(server, tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    with pytest.raises(InputError, match=r"REQUESTS_CA_BUNDLE: .*gone\.pem"):
        probe(Endpoint(server.url, "m"))
