"""`result.json`: the one record of a cell's run. Every report is a view of it."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, Field, JsonValue, create_model, model_validator

from servegate import registry
from servegate.record import Record
from servegate.record.activity import Activity
from servegate.record.judgement import GateBasis, Judgement
from servegate.record.verdict import NO_GATE, Fault, StoredVerdict

SCHEMA = 1

OWN = "custom"
"""The `kind` of a user's own test."""

if TYPE_CHECKING:
    from servegate.gates.accuracy.measurement import Accuracy
    from servegate.gates.offload.proof import OffloadProof
    from servegate.gates.probes.measurement import Probe
    from servegate.gates.workloads.measurement import Perf


class GpuRecord(Record):
    index: int
    arch: str
    model: str
    """Tells an MI355X from an MI350X, which share an arch."""
    vram_bytes: int


class OverlayRecord(Record):
    """What an image was built from, on top of the cell's own."""

    tag: str
    dockerfile: str
    """Relative to the cell's folder, as are the inputs."""
    inputs: dict[str, str] = {}
    sha256: dict[str, str] = {}
    commits: dict[str, str] = {}
    """Of the inputs that are git checkouts."""


class MountRecord(Record):
    """A file or folder of the host that the cell gave its container."""

    source: str
    target: str
    writable: bool = False
    kept: str | None = None
    """Its copy, relative to the cell's folder. Only a small one has one."""


class Allocation(Record):
    """The host memory that an offload tier was given."""

    tier: str
    budget_gb: float
    allocated_gb: float
    setting: str
    """The flag or variable and its value, in the tier's own unit."""
    shared_memory: bool = False
    """The pool lives in /dev/shm."""
    pinned: bool = False
    """The pool counts against the GPUs' GTT limit."""


class Setting(Record):
    requested: JsonValue = None
    effective: JsonValue = None


class ProcessRecord(Record):
    """One worker, or the router, of a cell with roles."""

    name: str
    """Such as `prefill` or `decode-2`. Its log is NAME.log."""
    role: str
    host: str = ""
    url: str = ""
    image_digest: str | None = None
    gpus: list[int] = []
    """By their indices on its node."""
    argv: list[str] = []
    env: dict[str, str] = {}
    settings: dict[str, JsonValue] = {}
    """As the engine reports them."""


class Provenance(Record):
    """What was really used."""

    host: str = ""
    slurm_job: str | None = None
    runtime: str | None = None
    url: str | None = None
    image: str | None = None
    """As the cell names it."""
    image_digest: str | None = None
    """A reference that always gives this image: `name@sha256:...`, or the id of a local one."""
    image_env: dict[str, str] = {}
    """With those that the site file gives every container."""
    mounts: list[MountRecord] = []
    components: dict[str, str] = {}
    """Package to version, as the rehearsal found them in the image."""
    overlay: OverlayRecord | None = None
    revision: str | None = None
    drafts: dict[str, str | None] = {}
    """Repo to revision."""
    argv: list[str] = []
    """With roles, this and `env` are the first decode worker's."""
    env: dict[str, str] = {}
    processes: list[ProcessRecord] = []
    """Empty for a cell without roles."""
    settings: dict[str, JsonValue] = {}
    """As the engine reports them."""
    changed_settings: dict[str, Setting] = {}
    """Those that the engine set to something other than was asked."""
    gpus: list[GpuRecord] = []
    """Of every role, on every node."""
    driver: str | None = None
    offload: Allocation | None = None
    forced_acceptance: float | None = None
    seed: int | None = None
    catalog: str | None = None
    """The file that defined the cell."""
    overridden: list[str] = []
    """The keys that `--cell-set` or `--cell-image` changed."""
    masked: list[str] = []
    """The keys of the cell's definition in which a secret is stored as a mask."""
    data: str | None = None
    """The folder that `--cell-data` named."""
    require_gate: bool = False


class Measurement(Record):
    """What a gate measured. An outcome stores it under the gate's `kind`."""

    protocol: dict[str, JsonValue] = {}
    """How it was measured: all that must be equal before two are compared."""
    notes: list[str] = []

    @property
    def partial(self) -> bool:
        """It ended early, and so makes no baseline."""
        return False

    @property
    def has_baseline(self) -> bool:
        """False where only its gate's other tests have one."""
        return True

    def figures(self) -> Mapping[str, float | None]:
        """For junit, the reports and the baseline. By default, each field that is a number."""
        return {name: value for name, value in self if type(value) in (int, float)}

    def marks(self, outcome: "Outcome", used: Provenance) -> Iterable[str]:
        """A word or two for each thing that a reader must know before quoting the figures."""
        return ()

    def files(self) -> Mapping[str, str]:
        """What to read after a failure: labels, and paths within the cell's folder."""
        return {}

    def conditions(self, used: Provenance) -> dict[str, JsonValue]:
        """All that a run must share with a baseline to be held against it."""
        return self.protocol


class Outcome(Record):
    """One test: a gate's, with its measurement under the name of its `kind`, or a user's own."""

    test: str
    """`gsm8k` for a task, `8k1k-c8` or `8k1k-r2` for a point, `8k1k-search` for a search."""
    kind: str
    """A later release may have more kinds, as it may have more verdicts and gates."""
    name: str = ""
    """Its name under the gate's key. For a user's test that judged a measurement again, that one's `test`."""
    concurrency: int | None = None
    rate: float | None = None
    verdict: StoredVerdict
    fault: Fault | None = None
    judgement: Judgement | None = None
    activity: Activity | None = None
    profile: str | None = None
    """The kernel trace's folder, relative to the cell's."""
    seconds: float = 0
    repro: str = ""
    # Not one of pydantic's private attributes, which are pickled and compared.
    __slots__ = ("_require",)

    if TYPE_CHECKING:
        _require: Callable[[str], None]
        accuracy: Accuracy | None = None
        perf: Perf | None = None
        offload: OffloadProof | None = None
        probes: Probe | None = None

    @model_validator(mode="after")
    def _with_measurements(self) -> Self:
        self._type_extras(_measurements())
        return self

    def require(self, check: str) -> None:
        """Let this check decide the test that was given the outcome. With no such call, all of them do.

        They are judged together when the test ends, so that one miss hides no other.
        """
        __tracebackhide__ = True
        if not hasattr(self, "_require"):
            raise TypeError("only an outcome that a fixture gave to a test can require a check")
        self._require(check)

    @property
    def measurement(self) -> Measurement | None:
        found = (self.model_extra or {}).get(self.kind)
        return found if isinstance(found, Measurement) else None

    @property
    def gate(self) -> GateBasis:
        return self.judgement.gate if self.judgement else "none"

    @property
    def lacks_gate(self) -> bool:
        """It is red for that alone, so any figures that it has can be trusted."""
        return self.fault is not None and self.fault.signature == NO_GATE

    @property
    def cause(self) -> str:
        return self.fault.cause if self.fault else self.judgement.reason if self.judgement else ""

    @property
    def advice(self) -> str:
        return self.fault.advice if self.fault else self.judgement.advice if self.judgement else ""


@cache
def _measurements() -> type[BaseModel]:
    stored = ((gate.kind, gate.measurement_type) for gate in registry.gates().values())
    types: dict[str, Any] = {kind: (shape | None, None) for kind, shape in stored if shape}
    return create_model("Outcome", **types)


class Attempt(Record):
    """A try that failed and was repeated."""

    test: str
    fault: Fault
    host: str = ""
    folder: str | None = None
    """Its artifacts, relative to the cell's folder."""


class Result(Record):
    """One run of one cell."""

    schema_version: int = Field(default=SCHEMA, alias="schema")
    servegate: str
    cell: str
    model: str
    backend: str
    definition: dict[str, JsonValue] = {}
    """The resolved cell, overrides included. Empty for a cell that is broken."""
    started: datetime
    finished: datetime | None = None
    """None while it runs, and after a run that was killed."""
    planned: list[str] = []
    """The tests that were selected. One with no outcome is red."""
    nodeids: dict[str, str] = {}
    """pytest's name for each test."""
    series: str | None = None
    """Shared by the runs of one `--cell-repeat`, all but the last of which are under attempts/."""
    used: Provenance = Provenance()
    phases: dict[str, float] = {}
    """Seconds: `pull`, `rehearse`, `download`, `wait`, `start`, `accuracy`, `perf`, `stop`, and others."""
    quick_check_passed: bool = False
    outcomes: list[Outcome] = []
    attempts: list[Attempt] = []
    shutdown: Fault | None = None
    """What went wrong after the last test, such as VRAM that never came free."""
    notes: list[str] = []
