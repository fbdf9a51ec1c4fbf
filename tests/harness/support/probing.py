"""One probe and its verdict in this process, which saves the seconds that a whole run takes to start."""

from types import SimpleNamespace

from servegate.catalog.cell import Cell
from servegate.client.endpoint import Endpoint
from servegate.gates.base import Service
from servegate.gates.probes.gate import ProbesGate
from servegate.gates.probes.judgement import judge_probe, trigger_of
from servegate.gates.probes.run import ProbeRun
from servegate.record.activity import Activity, Counters
from servegate.registry import backend_for

from support.quiet_watch import QuietWatch
from support.standin import serve

MODEL, CONTEXT, POOL = "acme/tiny", 16384, 32768
TOOLS = {"--enable-auto-tool-choice": True, "--tool-call-parser": "kimi_k2"}


def engine_for_probes(**settings):
    argv = [word for pair in TOOLS.items() for word in pair if word is not True]
    return serve(model=MODEL, argv=argv, context=CONTEXT, pool=POOL, **settings)


def probed(url, folder, name, settings=None, *, secrets=()):
    """Its `probe`, `judgement` and `trigger`, on that engine or a proxy before it."""
    fields = {"backend": "vllm", "image": "i", "args": TOOLS, "probes": {name: settings or {}}}
    cell = Cell(id="m-c", model={"name": "m", "repo": MODEL}, **fields)
    endpoint = Endpoint(url, MODEL, backend_for(cell).dialect, context_length=CONTEXT, secrets=secrets)
    watch = QuietWatch()
    watch.settle, watch.activity = watch.check, Activity
    service = Service(endpoint, watch, {"kv_pool_tokens": POOL}, Counters, [], None, None)
    probe = ProbeRun(name, cell, service, folder, None).measure()
    judgement = judge_probe(probe, ProbesGate.checks, None)
    return SimpleNamespace(probe=probe, judgement=judgement, trigger=trigger_of(probe, judgement))
