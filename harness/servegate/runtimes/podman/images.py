"""The images that this user's Podman has."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.container.images import (
    BuildError,
    Image,
    ImageStore,
    repository,
    split_registry,
    variables,
)
from servegate.runtimes.container.program import ProgramError, call, output_of


class PodmanImages(ImageStore):
    program = "podman"

    def find(self, reference: str) -> Image | None:
        """A pull gives an image its registry's name, and a build or a load may give it `localhost/`."""
        hostless = qualified(reference) != reference
        for name in [qualified(reference), *[f"localhost/{reference}"] * hostless]:
            try:
                (attrs,) = json.loads(call(["podman", "image", "inspect", name]))
            except ProgramError as error:
                if "image not known" in str(error) or "no such" in str(error):
                    continue
                if "reference" in str(error):
                    raise self.no_such_image(reference, str(error)) from None
                cause, advice = f"Podman failed to look up {reference}", "Run `podman info` as this user."
                raise fault_error(Verdict.NODE, cause, evidence=str(error), advice=advice) from None
            own = f"sha256:{attrs['Id'].removeprefix('sha256:')}"
            digest = f"{repository(reference)}@{reference.partition('@')[2] or attrs['Digest']}"
            env = variables((attrs.get("Config") or {}).get("Env") or [])
            return Image(own, own if name.startswith(("localhost/", "sha256:")) else digest, env)
        return None

    def pull(self, reference: str, progress: Callable[[str], None]) -> None:
        self.refuse_id(reference)
        progress(reference)
        try:
            for line in output_of(["podman", "pull", qualified(reference)]):
                progress(line.decode(errors="replace").strip()[:60])
        except ProgramError as error:
            raise self.pull_error(reference, str(error)) from None

    def build(self, context: Path, tag: str, args: Mapping[str, str]) -> Iterator[bytes]:
        values = [f"--build-arg={name}={value}" for name, value in args.items()]
        flags = ["--network=host", "--force-rm", "--format=docker", *values, "-t", tag]
        try:
            yield from output_of(["podman", "build", *flags, str(context)])
        except ProgramError as error:
            raise BuildError(str(error)) from None


def qualified(reference: str) -> str:
    """Podman takes a name with no host to whichever registries the site lists, or to none."""
    return reference if reference.startswith("sha256:") else "/".join(split_registry(reference))
