"""AgentX as a pinned tool: its environment, its command and its process."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from servegate.assets.environments import environment
from servegate.client.endpoint import Endpoint
from servegate.config.site import Site
from servegate.diagnosis import log
from servegate.gates.traces import tap
from servegate.record.verdict import Verdict, fault_error
from servegate.runtimes.process_tree import ProcessInstance
from servegate.secrets import secret_values

REQUIREMENT = "agentx-harness==1.0.12"
DURATION = 3600
SEED = 42
ENTRIES = 393
WARMUP_PER_LANE = 10
BUILD_TIMEOUT = 1800
IDLE_CAP = 10
"""Seconds for which the scenario lets all lanes think at once."""

_SHORTEST_SAFE = 900
_FETCH_TIMEOUT = 3600
_FLAGS = (
    *("--scenario", "inferencex-agentx-mvp"),
    *("--endpoint", "/v1/chat/completions"),
    *("--endpoint-type", "chat"),
    *("--stats-interval", "30"),
    *("--failed-request-threshold", "0.10"),
    *("--trajectory-start-min-ratio", "0.25"),
    *("--trajectory-start-max-ratio", "0.75"),
    *("--warmup-requests-per-lane", str(WARMUP_PER_LANE)),
    *("--trace-idle-gap-cap-seconds", "300"),
    # Under --scenario, this also sets --agentic-warmup-grace-period.
    *("--warmup-grace-period", "1800"),
    *("--slice-duration", "1.0"),
    "--streaming",
    "--use-server-token-count",
    "--no-gpu-telemetry",
    "--tokenizer-trust-remote-code",
    # These two are ours: the supervisor reads the engine's metrics and shows the progress.
    "--no-server-metrics",
    *("--ui", "none"),
)


def arguments(endpoint: Endpoint, traces: Path | str, **options: Any) -> list[str]:
    """InferenceX's command. `traces` is a folder, or the name of a corpus. Each option names a flag."""
    values = {"url": endpoint.url, "model": endpoint.model, **options}
    values["max_context_length"] = endpoint.context_length
    if local := isinstance(traces, Path):
        values |= {"custom_dataset_type": "weka_trace", "input_file": traces}
    else:
        values["public_dataset"] = traces
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value is not None]
    override = ["--unsafe-override"] if local or options["benchmark_duration"] < _SHORTEST_SAFE else []
    return ["profile", *_FLAGS, *flags, *override]


class AgentX:
    """Runs it from an environment of its own, which is installed on first use."""

    def __init__(self, site: Site, progress: Callable[[str], None]) -> None:
        python = "3.13" if sys.version_info >= (3, 14) else None
        self._python = environment(site, "agentx", [REQUIREMENT], progress, python=python) / "python"
        self._site = site
        self.cache = site.cache.absolute() / "agentx"

    def fetch(self, tokenizer: str, corpus: str | None) -> None:
        """Download and try what a replay needs, so that it cannot fail on that with the model loaded."""
        deadline = time.monotonic() + _FETCH_TIMEOUT
        argv = ["fetch", tokenizer, *([corpus] if corpus else [])]
        with scratch_folder() as scratch, self.running(argv, scratch, scratch / "fetch.log") as process:
            while (ended := process.exit()) is None:
                if time.monotonic() > deadline:
                    cause = f"AgentX had not fetched its tokenizer and traces after {_FETCH_TIMEOUT} s"
                    raise fault_error(Verdict.NODE, cause, advice="Check this node's link to the hub.")
                time.sleep(0.1)
            cause = "".join(log.tail(process.log, 1)) or f"AgentX exited with code {ended.code}"
            if ended.code == tap.OUTAGE:
                advice = "Check this node's link to the hub, and run again."
                raise fault_error(Verdict.NODE, cause, advice=advice)
            if ended.code != 0:
                advice = "Check the workload's `tokenizer` and `traces`, and the access to the hub."
                raise fault_error(Verdict.CONFIG, cause, advice=advice)

    @contextmanager
    def running(
        self,
        argv: Sequence[str],
        scratch: Path,
        output: Path,
        *,
        key: str | None = None,
        offline: bool = False,
    ) -> Iterator[ProcessInstance]:
        # The caller's own AIPERF_ settings would change the protocol without a trace in the record.
        env: dict[str, str | None] = {name: None for name in os.environ if name.startswith("AIPERF_")}
        env |= {
            "AIPERF_DATASET_CONFIGURATION_TIMEOUT": str(BUILD_TIMEOUT),
            "AIPERF_SERVICE_PROFILE_CONFIGURE_TIMEOUT": str(BUILD_TIMEOUT),
            "AIPERF_HTTP_TCP_USER_TIMEOUT": "900000",
            "AIPERF_DATASET_MMAP_CACHE_DIR": str(self.cache / "datasets"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": None,
            "TMPDIR": str(scratch),
            tap.PARENT: str(os.getpid()),
            tap.KEY: key,
        }
        if offline:
            env["HF_HUB_OFFLINE"] = "1"
        secrets = [key, *secret_values(self._site)]
        command = [str(self._python), "-P", tap.__file__, *argv]
        process = ProcessInstance("agentx", command, env, output, secrets=list(filter(None, secrets)))
        try:
            yield process
        finally:
            process.stop(0.5)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """AgentX binds sockets under it, and a socket's path holds only 107 bytes."""
    parent = None if len(tempfile.gettempdir()) < 24 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="servegate-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)
