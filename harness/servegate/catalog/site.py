"""`servegate.toml`: the facts of one site, which never belong in a cell."""

import os
from pathlib import Path

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Spec


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "servegate"


class NodeFacts(Spec):
    gpus: NonNegativeInt | None = None
    """How many GPUs a healthy node has."""
    root: Path = Path("/")
    """Where `sys` and `dev` are found."""
    locks: Path = Path("/var/tmp/servegate")
    """One folder on a local disk, shared by every user of the node."""
    ports: tuple[PositiveInt, PositiveInt] = (20000, 29999)
    lease_wait: PositiveFloat = 6 * 3600
    """Seconds to wait for GPUs that another run holds."""
    keep: PositiveFloat = 3600
    """Seconds that a kept server stays up."""
    share_during_perf: bool = False
    """Let other cells work on the node while performance is measured."""


class SlurmFacts(Spec):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    nodelist: str | None = None
    exclude: str | None = None
    sbatch: tuple[str, ...] = ()
    """More arguments for `sbatch`."""
    max_parallel: PositiveInt = 4


class Site(Spec):
    file: Path | None = Field(default=None, exclude=True)
    cache: Path = Field(default_factory=_default_cache)
    """Data sets, tool environments and JIT caches."""
    weights: tuple[Path, ...] = ()
    """Folders that hold checkpoints, shared ones first. Defaults to the Hugging Face cache."""
    signatures: tuple[Path, ...] = ()
    """More failure signatures."""
    secrets: tuple[str, ...] = ()
    """Names of variables that are passed on to servers, and whose values are never written."""
    api_key_env: str = "SERVEGATE_API_KEY"
    """The variable that holds the key for `--cell-url`."""
    node: NodeFacts = NodeFacts()
    slurm: SlurmFacts = SlurmFacts()
