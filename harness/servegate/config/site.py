"""`servegate.toml`: the facts of one site, which never belong in a cell."""

import os
import re
import resource
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from servegate.catalog.builder import build
from servegate.catalog.cell import definite_runtimes
from servegate.catalog.checks import VARIABLE, VISIBILITY
from servegate.catalog.mounts import LEASED_ONLY, Mount, mount_problems, shows_gpus
from servegate.catalog.parser import MAX_NESTING, read_text
from servegate.catalog.shorthand import expand_shorthand
from servegate.catalog.spec import FieldPath, Place, Problem, Problems, Spec
from servegate.catalog.tree import List, Map, Node, Scalar, place_of
from servegate.errors import InputError
from servegate.secrets import looks_secret
from servegate.text import hint, quoted


class SlurmSettings(Spec):
    """Its `[slurm]` table."""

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


NAME = "servegate.toml"
_SYSTEM = Path("/etc")


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "servegate"


class NodeSettings(Spec):
    """Its `[node]` table."""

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
    interface: str | None = None
    """The network interface on which a cell that spans nodes listens, such as `eth0`."""
    share_during_perf: bool = False
    """Let other cells work on the node while performance is measured."""


class ContainerSettings(Spec):
    """Its `[container]` table: what every container is given."""

    mounts: tuple[str, ...] = ()
    """As a cell writes them."""
    devices: tuple[Path, ...] = ()
    """Device nodes, or folders of them. Never a GPU's."""
    capabilities: tuple[str, ...] = ()
    limits: dict[str, int] = Field(default_factory=dict)
    """By `ulimit`'s names, such as `memlock`. -1 is no limit."""
    env: dict[str, str] = Field(default_factory=dict)
    """These replace an image's variables, and a cell's replace these."""


def rlimit(name: str) -> int:
    """The kernel's number for a limit."""
    return int(getattr(resource, f"RLIMIT_{name.upper()}"))


class Site(Spec):
    """All of the file."""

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
    runtime: str = "docker"
    """For the cells that name none."""
    container: ContainerSettings = ContainerSettings()
    node: NodeSettings = NodeSettings()
    slurm: SlurmSettings = SlurmSettings()


def load_site(start: Path | None = None) -> Site:
    """The first site file that is found, or the defaults."""
    if named := os.environ.get("SERVEGATE_SITE"):
        file = _resolved(Path(named), Path.cwd())
        if not os.path.lexists(file):
            raise InputError(f"SERVEGATE_SITE names {named}, which does not exist")
        return _read(file)
    here = (start or Path.cwd()).resolve()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folders = (here, *here.parents, config / "servegate", config, _SYSTEM / "servegate", _SYSTEM)
    # Unlike Path.is_file, this passes over folders that we may not enter.
    found = next(filter(os.path.isfile, (folder / NAME for folder in folders)), None)
    return _read(found) if found else Site()


def _read(file: Path) -> Site:
    text = read_text(file)
    try:
        tree = expand_shorthand(_node(tomllib.loads(text), (), file, _lines(text)), Site)
    except ValueError as error:
        raise InputError(f"{Place(file)}: not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(f"{Place(file)}: nested deeper than {MAX_NESTING} levels") from None
    site, problems = build(Site, tree)
    if site:
        problems = [Problem(place_of(tree, path), path, message) for path, message in _problems(site)]
    if problems or not site:
        raise InputError("\n".join(map(str, problems)))
    return _anchored(site, file)


def _lines(text: str) -> dict[FieldPath, int]:
    """tomllib keeps no positions, so this finds the line of each plainly written key."""
    lines: dict[FieldPath, int] = {}
    table: FieldPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[+\s*([\w.-]+)\s*\]", line):
            table = tuple(header[1].split("."))
            lines.setdefault(table, number)
        elif key := re.match(r"\s*([\w.-]+)\s*=", line):
            lines.setdefault((*table, *key[1].split(".")), number)
    return lines


def _node(value: Any, path: FieldPath, file: Path, lines: dict[FieldPath, int]) -> Node:
    if len(path) > MAX_NESTING:
        raise RecursionError
    place = Place(file, lines.get(path[:2]) or lines.get(path[:1]))
    if isinstance(value, dict):
        return Map(place, {key: _node(item, (*path, key), file, lines) for key, item in value.items()})
    if isinstance(value, list):
        return List(place, tuple(_node(item, (*path, str(n)), file, lines) for n, item in enumerate(value)))
    return Scalar(place, str(value).lower() if isinstance(value, bool) else str(value), plain=False)


def _problems(site: Site) -> Problems:
    for key, names in (("secrets", site.secrets), ("api_key_env", (site.api_key_env,))):
        if not all(map(VARIABLE.fullmatch, names)):
            yield (key,), "takes the names of variables, such as HF_TOKEN, and never their values"
    first, last = site.node.ports
    if not first <= last <= 65535:
        yield ("node", "ports"), "takes the first and the last port of a range, up to 65535"
    if site.runtime not in (runtimes := definite_runtimes()):
        yield ("runtime",), f"there is no runtime {quoted(site.runtime)}{hint(site.runtime, runtimes)}"
    yield from ((("container", *path), message) for path, message in _container_problems(site.container))


def _container_problems(given: ContainerSettings) -> Problems:
    yield from mount_problems(given.mounts, ("mounts",))
    for node in given.devices:
        if not node.is_absolute() or ":" in str(node):
            yield ("devices",), f"{node} is not a device's path; write one such as /dev/infiniband"
        elif shows_gpus(node):
            yield ("devices",), f"remove {node}; {LEASED_ONLY}"
    for name in given.capabilities:
        if not re.fullmatch("[A-Za-z_]+", name):
            yield ("capabilities",), f'{quoted(name)} is not a capability; write a list, as in ["IPC_LOCK"]'
    limits = [name.removeprefix("RLIMIT_").lower() for name in dir(resource) if name.startswith("RLIMIT_")]
    for name, value in given.limits.items():
        if name not in limits:
            yield ("limits", name), f"there is no such limit{hint(name, limits)}"
        elif value < -1:
            yield ("limits", name), "takes a number, or -1 for no limit"
    for name, text in given.env.items():
        if not VARIABLE.fullmatch(name):
            yield ("env", name), "is not a variable's name"
        elif name in VISIBILITY:
            yield ("env", name), f"remove it; {LEASED_ONLY}"
        elif looks_secret(name, text):
            yield ("env", name), "looks like a secret; export it, and list its name under `secrets`"


def _resolved(path: Path, folder: Path) -> Path:
    try:
        return Path(os.path.normpath(folder / Path(os.path.expandvars(path)).expanduser()))
    except RuntimeError:
        raise InputError(f"{path}: there is no such user's home folder") from None


def _anchored(site: Site, file: Path) -> Site:
    """Paths are relative to the file, so that they mean the same from any working folder."""
    folder = file.parent
    node = {"root": _resolved(site.node.root, folder), "locks": _resolved(site.node.locks, folder)}
    # A default must stay known as one.
    cache = {"cache": _resolved(site.cache, folder)} if "cache" in site.model_fields_set else {}
    weights = tuple(_resolved(path, folder) for path in site.weights)
    signatures = tuple(_resolved(path, folder) for path in site.signatures)
    mounts = [Mount.parse(text, lambda path: _resolved(Path(path), folder)) for text in site.container.mounts]
    container = site.container.model_copy(update={"mounts": tuple(mount.written for mount in mounts)})
    paths = {"container": container, "file": file, "weights": weights, "signatures": signatures, **cache}
    return site.model_copy(update=paths | {"node": site.node.model_copy(update=node)})
