"""The images that Docker's daemon has."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from docker.errors import APIError, NotFound
from docker.utils import parse_repository_tag

from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.container.images import REFUSED, BuildError, Image, ImageStore, repository, variables
from servegate.runtimes.docker.daemon import daemon, explanation


class DockerImages(ImageStore):
    program = "docker"

    def find(self, reference: str) -> Image | None:
        with daemon(f"look up {reference}") as client:
            try:
                attrs = client.images.get(reference).attrs
            except NotFound:
                return None
            except APIError as error:
                if error.is_client_error() or "invalid reference" in explanation(error):
                    raise self.no_such_image(reference, explanation(error)) from None
                raise
        name = repository(reference)
        digests: list[str] = attrs.get("RepoDigests") or []
        if "@" in reference:
            digest = f"{name}@{reference.partition('@')[2]}"
        else:
            # Docker lists its hub's images without their host.
            digest = next((each for each in digests if name.endswith(repository(each))), attrs["Id"])
        return Image(attrs["Id"], digest, variables((attrs.get("Config") or {}).get("Env") or []))

    def pull(self, reference: str, progress: Callable[[str], None]) -> None:
        self.refuse_id(reference)
        layers: dict[str, tuple[int, int]] = {}
        tag = parse_repository_tag(reference)[1] or "latest"
        progress(reference)
        with daemon(f"pull {reference}") as client:
            try:
                for event in client.api.pull(repository(reference), tag, stream=True, decode=True):
                    if "error" in event:
                        raise self.pull_error(reference, event["error"])
                    detail = event.get("progressDetail") or {}
                    if event.get("status") == "Downloading" and detail.get("total"):
                        layers[event["id"]] = (detail.get("current", 0), detail["total"])
                        done, total = map(sum, zip(*layers.values(), strict=True))
                        progress(f"{done / 1e9:.1f} of {total / 1e9:.1f} GB")
                    elif event.get("status") == "Extracting":
                        progress(f"extracting layer {event['id']}")
            except APIError as error:
                raise self.pull_error(reference, explanation(error)) from None

    def build(self, context: Path, tag: str, args: Mapping[str, str]) -> Iterator[bytes]:
        with daemon("build the overlay") as client:
            for event in client.api.build(
                str(context),
                tag,
                buildargs=dict(args),
                network_mode="host",
                rm=True,
                forcerm=True,
                decode=True,
            ):
                if "error" in event:
                    raise BuildError(event["error"])
                yield event.get("stream", "").encode(errors="replace")


def registry_digest(reference: str) -> str:
    """The digest that the reference has now, asked with the user's own Docker login."""
    with daemon(f"look up {reference}") as client:
        try:
            return str(client.images.get_registry_data(reference).id)
        except APIError as error:
            reason = explanation(error)
    if not REFUSED.search(reason):
        cause = f"the registry of {reference} cannot be reached"
        raise fault_error(Verdict.NODE, cause, evidence=reason, advice="Check this node's network.")
    advice = "Check the tag, and `docker login` to a private registry."
    cause = f"the registry gives no digest for {reference}"
    raise fault_error(Verdict.CONFIG, cause, evidence=reason, advice=advice)
