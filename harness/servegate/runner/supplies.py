"""All that a server needs and that takes no GPU: image, overlay, environment and weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from servegate.assets import weights
from servegate.assets.environments import environment, find_environment
from servegate.assets.weights import Weights
from servegate.backends.launch import Checkpoint
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.config.options import Options
from servegate.node import node_lock
from servegate.progress import Status
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runner.preflight import image_of
from servegate.runner.recorder import Recorder
from servegate.runtimes.docker import overlay
from servegate.runtimes.docker.images import Image, find_image, is_pinned, obtain_image
from servegate.secrets import without_secret_names


@dataclass
class Supplies:
    image: Image | None = None
    """None for the process runtime."""
    programs: Path | None = None
    """The bin folder of the cell's own environment."""
    weights: list[Weights] = field(default_factory=list)

    def can_rehearse(self, cell: Cell) -> bool:
        """Of a custom command nothing is known but its container or its packages."""
        return cell.rehearse and bool(backend_for(cell).loaders or self.image or self.programs)


def checkpoints(cell: Cell, options: Options) -> list[Checkpoint]:
    return [
        Checkpoint(each.repo, options.drafts.get(each.repo) or each.revision)
        for each in backend_for(cell).checkpoints(cell)
    ]


def size_gb(cell: Cell, checkpoint: Checkpoint) -> float | None:
    return cell.model.size_gb if checkpoint.repo == cell.model.repo else None


class Supplier:
    def __init__(self, cell: Cell, options: Options, recorder: Recorder, status: Status) -> None:
        self._cell = cell
        self._options = options
        self._recorder = recorder
        self._status = status
        self._used = recorder.result.used

    def check_weights(self) -> None:
        """Access and disk, which take seconds to find, before a pull that takes minutes."""
        for checkpoint in checkpoints(self._cell, self._options):
            finding = weights.check_hub(checkpoint, self._options.site, size_gb(self._cell, checkpoint))
            if not finding.ok:
                raise finding.error()

    def fetch_engine(self) -> Supplies:
        runtime = self._options.runtime or self._cell.runtime
        # A pass without it would be taken for this image's.
        on_trial = self._cell.image and "image" in self._used.overridden
        if on_trial and runtime == "process":
            advice = "Add --cell-runtime=docker, or leave out --cell-image."
            raise fault_error(
                Verdict.CONFIG, f"a process would not try the image {self._cell.image}", advice=advice
            )
        if runtime != "process":
            try:
                image = self._image()
            except FaultError as error:
                if runtime == "docker" or on_trial:
                    raise
                self._tell(f"Running as a process, since {error}.")
            else:
                if runtime == "auto":
                    self._tell("Running in a container.")
                self._used.runtime = "docker"
                return Supplies(image=image)
        self._used.runtime, self._used.image, self._used.image_digest = "process", None, None
        self._used.overlay = None
        if not self._cell.packages:
            return Supplies()
        with self._working("install"):
            site, packages = self._options.site, self._cell.packages
            return Supplies(programs=environment(site, self._cell.backend, packages, self._status.progress))

    def find_engine(self) -> Supplies | None:
        """What `fetch_engine` would give, if that takes no pull, build or install."""
        cell, runtime = self._cell, self._options.runtime or self._cell.runtime
        if runtime != "process" and cell.image:
            image = find_image(cell.image)
            if image and cell.overlay:
                image = find_image(overlay.stage(cell, cell.overlay, image, self._recorder.folder).tag)
            if image or runtime == "docker":
                return Supplies(image=image) if image else None
        if not cell.packages:
            return Supplies() if runtime == "process" or not cell.image else None
        programs = find_environment(self._options.site, cell.backend, cell.packages)
        return Supplies(programs=programs) if programs else None

    def fetch_weights(self, *, small: bool = False) -> list[Weights]:
        """`small`: of a checkpoint that is not here, only the config, the tokenizer and the like."""
        fetched, site, progress = [], self._options.site, self._status.progress
        for checkpoint in checkpoints(self._cell, self._options):
            with self._working("download", checkpoint.repo):
                size = size_gb(self._cell, checkpoint)
                fetch = weights.fetch_small if small else partial(weights.fetch, size_gb=size)
                fetched.append(fetch(checkpoint, site, progress))
        if fetched:
            self._used.revision = fetched[0].revision
            self._used.drafts = {draft.repo: draft.revision for draft in fetched[1:]}
            if fetched[0].revision not in (None, self._cell.model.revision):
                self._recorder.note(f"The model is not pinned; it resolved to {fetched[0].revision}.")
        return fetched

    def _image(self) -> Image:
        cell, folder = self._cell, self._recorder.folder
        reference = image_of(cell)
        with self._working("pull"):
            image = obtain_image(reference, self._status.progress)
        self._used.image_digest = image.digest
        if not is_pinned(reference):
            self._recorder.note(f"The image is not pinned; it resolved to {image.digest}.")
        if cell.overlay:
            with self._working("build"):
                self._used.overlay = record = overlay.stage(cell, cell.overlay, image, folder)
                record.commits |= self._options.commits
                cache, progress = self._options.site.cache, self._status.progress
                image = overlay.build(
                    record,
                    cell.overlay,
                    image,
                    folder,
                    cache=cache,
                    progress=progress,
                    secrets=self._recorder.secrets,
                )
        self._used.image_env = without_secret_names(image.env, self._options.site)
        return image

    @contextmanager
    def _working(self, phase: str, subject: str = "") -> Iterator[None]:
        with self._status.phase(phase, subject), node_lock.shared(self._options.site, self._status.progress):
            yield

    def _tell(self, text: str) -> None:
        self._status.say(text)
        self._recorder.note(text)
