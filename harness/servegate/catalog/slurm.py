"""The `[slurm]` table of `servegate.toml`."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.spec import Spec


class SlurmFacts(Spec):
    account: str | None = None
    partition: str | None = None
    qos: str | None = None
    nodelist: str | None = None
    """Each job gets one of these nodes."""
    exclude: str | None = None
    gres: str = "gpu"
    """What Slurm calls a GPU. Empty where it does not count them: then each job takes a whole node."""
    sbatch: tuple[str, ...] = ()
    """More arguments for `sbatch`."""
    python: str | None = None
    """A Python that has servegate, on the compute nodes. Defaults to the one that submits."""
    max_parallel: PositiveInt = 4
    max_minutes: PositiveInt | None = None
    """A cap on each job's time limit."""
    retries: NonNegativeInt = 1
    """How many other nodes a cell may try after a `node` verdict."""
    queue_wait: PositiveFloat = 24 * 3600
    """Seconds that a job may wait for a node."""
    poll: PositiveFloat = 10
    """Seconds between two calls of `squeue`."""
