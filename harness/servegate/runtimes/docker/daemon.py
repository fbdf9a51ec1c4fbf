"""The connection to Docker's daemon."""

from collections.abc import Iterator
from contextlib import contextmanager

import docker
import requests
import urllib3
from docker.errors import DockerException

from servegate.record.verdict import Verdict, fault_error

TIMEOUT = 300
"""Seconds for one call. Creating a container from a 50 GB image outlasts the SDK's 60."""

ERRORS = (DockerException, requests.RequestException, urllib3.exceptions.HTTPError, OSError)


def explanation(error: BaseException) -> str:
    return " ".join(str(getattr(error, "explanation", None) or error).split())


@contextmanager
def daemon(purpose: str) -> Iterator[docker.DockerClient]:
    """A client whose errors become the node's fault. `purpose` completes "Docker failed to ..."."""
    try:
        # A daemon that is up answers its first call at once.
        client = docker.from_env(timeout=20)
    except ERRORS as error:
        raise fault_error(
            Verdict.NODE,
            "the Docker daemon cannot be reached",
            evidence=explanation(error),
            advice="Start the daemon, and check DOCKER_HOST and that this user may open its socket.",
        ) from None
    client.api.timeout = TIMEOUT
    try:
        yield client
    except ERRORS as error:
        raise fault_error(
            Verdict.NODE,
            f"Docker failed to {purpose}",
            evidence=explanation(error),
            advice="Check the daemon's log and the free space under its data folder (`docker info`).",
        ) from None
    finally:
        client.close()
