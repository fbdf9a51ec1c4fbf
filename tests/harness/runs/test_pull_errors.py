"""Whose fault it is when an image cannot be had. The wordings are model-written, after Docker's."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from docker.errors import APIError, NotFound

from servegate.record.verdict import FaultError
from servegate.runtimes.docker import images

PINNED = f"acme/engine:1@sha256:{'a' * 64}"


def fault(monkeypatch, attempt, reason):
    def absent(_):
        raise NotFound("no such image")

    def refuse(*_, **__):
        raise APIError("500", explanation=reason)

    client = SimpleNamespace(
        images=SimpleNamespace(get=absent, get_registry_data=refuse), api=SimpleNamespace(pull=refuse)
    )
    monkeypatch.setattr(images, "daemon", lambda _: nullcontext(client))
    with pytest.raises(FaultError) as raised:
        attempt()
    return raised.value.fault


@pytest.mark.parametrize(
    ("reason", "verdict"),
    [
        ("dial tcp: lookup registry.example: no such host", "node"),
        ("Temporary failure in name resolution", "node"),
        ("connect: network is unreachable", "node"),
        ("connect: connection refused", "node"),
        ("context deadline exceeded", "node"),
        ("EOF", "node"),
        ("unexpected status from HEAD request: 429 Too Many Requests", "node"),
        ("unexpected status from HEAD request: 503 Service Unavailable", "node"),
        ("toomanyrequests: You have reached your unauthenticated pull rate limit", "node"),
        ("open /var/lib/docker/tmp/blob: permission denied", "node"),
        ("proxyconnect tcp: Host not found", "node"),
        ("Proxy Authentication Required", "node"),
        ("failed to register layer: layer does not exist", "node"),
        ("failed to extract layer sha256:1: content digest sha256:2: not found", "node"),
        ("manifest for acme/engine:1 not found: manifest unknown", "config"),
        ("failed to resolve reference: acme/engine:1: not found", "config"),
        ("pull access denied for acme/engine, repository does not exist", "config"),
        ("unauthorized: authentication required", "config"),
    ],
)
def test_only_a_registrys_refusal_is_the_cells_fault(monkeypatch, reason, verdict):
    pulled = fault(monkeypatch, lambda: images.DockerImages().obtain(PINNED, print), reason)
    asked = fault(monkeypatch, lambda: images.registry_digest(PINNED), reason)
    assert (pulled.verdict, asked.verdict, pulled.evidence) == (verdict, verdict, reason)
    assert "`docker load`, and name it with --cell-image" in pulled.advice
