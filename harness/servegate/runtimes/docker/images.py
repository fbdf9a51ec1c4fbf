"""Finds and pulls images, as a step of its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import docker
from docker.errors import APIError, NotFound
from docker.utils import parse_repository_tag

from servegate.catalog.names import is_pinned
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.docker.daemon import daemon, explanation

_REFUSED = re.compile(
    r"^(?!.*(?:proxy authentication|failed to (?:register|extract) layer)).*(?:"
    r"manifest unknown|name unknown|(?<!host )not found|does not exist|no matching manifest"
    r"|no match for platform|invalid reference|invalid checksum digest"
    r"|(?<!permission )denied|unauthorized|authentication required|no basic auth credentials)",
    re.IGNORECASE | re.DOTALL,
)
"""A registry's answers that no retry and no other node would change. An outage has too many wordings."""


@dataclass(frozen=True)
class Image:
    id: str
    digest: str
    """`name@sha256:...` for an image from a registry, and otherwise its id."""
    env: dict[str, str]


def repository(reference: str) -> str:
    name: str = parse_repository_tag(reference.partition("@")[0])[0]
    return name


def find_image(reference: str) -> Image | None:
    with daemon(f"look up {reference}") as client:
        return _inspect(client, reference)


def obtain_image(reference: str, progress: Callable[[str], None]) -> Image:
    """The image, pulled if it is not here. A tag from a registry is pulled again, since it may have moved."""
    with daemon(f"pull {reference}") as client:
        present = _inspect(client, reference)
        if present and (is_pinned(reference) or present.digest == present.id):
            return present
        if reference.startswith("sha256:"):
            raise _no_such_image(reference, "an image id cannot be pulled")
        try:
            _pull(client, reference, progress)
        except FaultError:
            if not present:
                raise
            progress("the registry does not answer; using the copy that is here")
        if image := _inspect(client, reference):
            return image
        raise _pull_error(reference, "the pull ended without an image")


def registry_digest(reference: str) -> str:
    """The digest that the reference has now, asked with the user's own Docker login."""
    with daemon(f"look up {reference}") as client:
        try:
            return str(client.images.get_registry_data(reference).id)
        except APIError as error:
            reason = explanation(error)
    if not _REFUSED.search(reason):
        cause = f"the registry of {reference} cannot be reached"
        raise fault_error(Verdict.NODE, cause, evidence=reason, advice="Check this node's network.")
    advice = "Check the tag, and `docker login` to a private registry."
    cause = f"the registry gives no digest for {reference}"
    raise fault_error(Verdict.CONFIG, cause, evidence=reason, advice=advice)


def _inspect(client: docker.DockerClient, reference: str) -> Image | None:
    try:
        attrs = client.images.get(reference).attrs
    except NotFound:
        return None
    except APIError as error:
        if error.is_client_error() or "invalid reference" in explanation(error):
            raise _no_such_image(reference, explanation(error)) from None
        raise
    name = repository(reference)
    digests: list[str] = attrs.get("RepoDigests") or []
    if "@" in reference:
        digest = f"{name}@{reference.partition('@')[2]}"
    else:
        # Docker lists its hub's images without their host.
        digest = next((each for each in digests if name.endswith(repository(each))), attrs["Id"])
    variables = (attrs.get("Config") or {}).get("Env") or []
    return Image(attrs["Id"], digest, dict(variable.partition("=")[::2] for variable in variables))


def _pull(client: docker.DockerClient, reference: str, progress: Callable[[str], None]) -> None:
    layers: dict[str, tuple[int, int]] = {}
    tag = parse_repository_tag(reference)[1] or "latest"
    progress(reference)
    try:
        for event in client.api.pull(repository(reference), tag, stream=True, decode=True):
            if "error" in event:
                raise _pull_error(reference, event["error"])
            detail = event.get("progressDetail") or {}
            if event.get("status") == "Downloading" and detail.get("total"):
                layers[event["id"]] = (detail.get("current", 0), detail["total"])
                done, total = map(sum, zip(*layers.values(), strict=True))
                progress(f"{done / 1e9:.1f} of {total / 1e9:.1f} GB")
            elif event.get("status") == "Extracting":
                progress(f"extracting layer {event['id']}")
    except APIError as error:
        raise _pull_error(reference, explanation(error)) from None


def _pull_error(reference: str, reason: str) -> FaultError:
    if _REFUSED.search(reason):
        return _no_such_image(reference, reason)
    advice = f"Check this node's network, and the free space under Docker's data folder. {_load(reference)}"
    return fault_error(Verdict.NODE, f"the pull of {reference} failed", evidence=reason, advice=advice)


def _no_such_image(reference: str, reason: str) -> FaultError:
    advice = f"Check the name, and `docker login` to a private registry. {_load(reference)}"
    cause = f"the image {reference} is not here and cannot be pulled"
    return fault_error(Verdict.CONFIG, cause, evidence=reason, advice=advice)


def _load(reference: str) -> str:
    """A loaded image has no digest, so a pinned name does not find it."""
    naming = ", and name it with --cell-image=<tag or id>" if "@" in reference else ""
    return f"Or bring the image with `docker load`{naming}."
