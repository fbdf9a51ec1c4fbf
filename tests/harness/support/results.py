"""Builds results, and their folders, for tests of the views. Every figure here is made up."""

from datetime import UTC, datetime, timedelta

from servegate import registry
from servegate.backends.launch import Address, Placement, port_count
from servegate.catalog.cell import Cell
from servegate.catalog.dump import definition
from servegate.catalog.roles import members
from servegate.record.activity import Activity, Timeline
from servegate.record.judgement import Check, Flip, Judgement, Paired
from servegate.record.result import Outcome, ProcessRecord, Provenance, Result
from servegate.record.store import RESULT, write_atomically
from servegate.record.verdict import Fault, Verdict

from support import measured

STARTED = datetime(2026, 3, 2, 9, 30, tzinfo=UTC)
IMAGE = "example/engine:1@sha256:" + "0" * 64
HOSTILE = (
    "::error::x ##[error]y <script>window.hacked=1</script> <img src=x onerror=window.hacked=1> a|b `c` ``` "
    "@someone [link](http://example.invalid/a) www.example.invalid **bold** [red]z[/red] =cmd() 100%"
    "\n::warning::w\r\x1b[31m\x00\u202e end"
)


def scored(score=0.95, *, test="gsm8k", threshold=0.93, questions=1319, paired=None, **fields):
    met = threshold is None or score >= threshold
    verdict = Verdict.PASSED if met else Verdict.REGRESSED
    reason = f"score {score} {'meets' if met else 'is below'} the threshold of {threshold}"
    checks = []
    if threshold is not None:
        checks.append(
            Check(
                metric="score", gate="threshold", verdict=verdict, text=reason, value=score, limit=threshold
            )
        )
    if paired:
        reference = {"reference": paired.before, "limit": paired.before - 0.01}
        checks.append(Check(metric="score", gate="baseline", verdict=verdict, text="paired", **reference))
    gate = "none" if threshold is None else "threshold"
    counts = {"questions": questions, "planned": questions, "truncated": 3, "empty": 1}
    accuracy = measured.accuracy(measured.answers("e"), score=score, **counts)
    judgement = Judgement(verdict=verdict, gate=gate, reason=reason, checks=checks, paired=paired)
    own = {"verdict": verdict, "accuracy": accuracy, "judgement": judgement, "seconds": 120.5}
    return Outcome(test=test, kind="accuracy", name=test, **own | fields)


def flipped(question="How many eggs are left?", before="So 9 are left. #### 9", after="So 8. #### 8"):
    flips = [
        Flip(index=17 + at, question=question, target="9", before=before, after=after, lost=at < 5)
        for at in range(7)
    ]
    return Paired(
        questions=1319,
        before=0.95,
        after=0.9,
        drop=0.05,
        interval=(0.036, 0.064),
        p_value=1e-6,
        detectable=0.012,
        lost=80,
        gained=14,
        flips=flips,
    )


def point(concurrency=8, *, name="8k1k", speed=1.0, floor=None, baseline=False, samples=0, **fields):
    tpot = (18 + 0.6 * concurrency) / speed
    output = 1000 * concurrency / tpot
    metrics = {"output_tok_s": output, "total_tok_s": 9 * output, "user_tok_s": 1000 / tpot}
    metrics |= {"output_tok_s_gpu": output / 8, "total_tok_s_gpu": 9 * output / 8, "request_s": output / 1024}
    for latency, mean in (
        ("ttft", 400 + 25 * concurrency),
        ("tpot", tpot),
        ("itl", tpot),
        ("e2e", 1024 * tpot),
    ):
        for statistic, factor in (("mean", 1), ("median", 0.97), ("p90", 1.2), ("p99", 1.5)):
            metrics[f"{statistic}_{latency}_ms"] = mean * factor
    verdict = Verdict.REGRESSED if floor and metrics["total_tok_s"] < floor else Verdict.PASSED
    reason = f"total_tok_s {metrics['total_tok_s']:.0f} against its floor of {floor}"
    checks = []
    if floor:
        limits = {"value": metrics["total_tok_s"], "limit": floor}
        checks.append(Check(metric="total_tok_s", gate="threshold", verdict=verdict, text=reason, **limits))
    if baseline:
        band = {"value": tpot, "reference": tpot / 1.02, "limit": tpot * 1.08}
        checks.append(Check(metric="mean_tpot_ms", gate="baseline", verdict="passed", text="within", **band))
    gate = "baseline" if baseline else "threshold" if floor else "none"
    perf = measured.perf(
        metrics,
        protocol={"input": 8192, "output": 1024},
        concurrency=concurrency,
        requests=10 * concurrency,
        input_tokens=81920 * concurrency,
        output_tokens=10240 * concurrency,
        seconds=10 * 1.024 * tpot,
    )
    judgement = Judgement(verdict=verdict, gate=gate, reason=reason if floor else "measured", checks=checks)
    own = {"verdict": verdict, "perf": perf, "judgement": judgement, "activity": activity(samples)}
    test = f"{name}-c{concurrency}"
    return Outcome(test=test, kind="perf", name=name, concurrency=concurrency, **own | fields)


def activity(samples):
    ramp = [min(1, 4 * at / samples) * (0.9 + 0.01 * (at * 7 % 10)) for at in range(samples)]
    scales = {"kv_use": 0.8, "running": 32, "waiting": 5, "hit_rate": 0.6, "power_w": 7200}
    series = {name: [scale * each for each in ramp] for name, scale in scales.items()}
    return Activity(timeline=Timeline(seconds=list(range(samples)), series=series if samples else {}))


def fault(verdict=Verdict.CRASHED, cause="a GPU memory access fault", **fields):
    own = {
        "evidence": "Memory access fault by GPU node-2 on address 0x7f00",
        "advice": "Try the previous image.",
        "log_tail": [f"INFO step {at}" for at in range(40)],
    }
    return Fault(verdict=verdict, cause=cause, **own | fields)


def failed(test="gsm8k", why=None, kind="accuracy", **fields):
    why = why or fault()
    return Outcome(test=test, kind=kind, verdict=why.verdict, fault=why, **{"name": test} | fields)


def result(*outcomes, cell="kimi_k3-vllm", backend="vllm", day=0, used=None, **fields):
    gpu = {"model": "AMD Instinct MI355X"}
    gpus = [measured.MI355X.model_copy(update=gpu | {"index": at}) for at in range(8)]
    provenance = {"host": "node-1", "slurm_job": "4242", "image": IMAGE, "image_digest": IMAGE, "gpus": gpus}
    for outcome in outcomes:
        outcome.repro = outcome.repro or f"servegate repro results/{cell} --test={outcome.test}"
    own = {
        "servegate": "0.1.0",
        "model": cell.partition("-")[0],
        "started": STARTED + timedelta(days=day),
        "finished": STARTED + timedelta(days=day, hours=1),
        "planned": [outcome.test for outcome in outcomes],
        "phases": {"pull": 95, "download": 240, "start": 1100, "accuracy": 420, "perf": 900, "stop": 25},
        "used": Provenance(**provenance | (used or {})),
    }
    return Result(cell=cell, backend=backend, outcomes=list(outcomes), **own | fields)


def with_roles(*outcomes, backend="sglang", nodes=(1, 2, 3), port=20000, day=0, **given):
    """1 prefill x 4 GPUs + 2 decode x 8, with the commands that its backend makes.

    The workers take one of `nodes` each, and the router the first. `given` changes a role or the cell.
    """
    roles = {"prefill": {"gpus": {"count": 4}}, "decode": {"gpus": {"count": 8}, "workers": 2}, "router": {}}
    roles = {name: role | given.pop(name, {}) for name, role in roles.items()}
    count = sum(role.get("workers", 1) * role["gpus"]["count"] for role in roles.values() if "gpus" in role)
    own = {
        "model": {"name": "kimi_k3", "repo": "moonshotai/Kimi-K3"},
        "gpus": {"count": count},
        "roles": roles,
    }
    cell = Cell.model_validate({"id": f"kimi_k3-{backend}_pair", "backend": backend, **own, **given})
    *workers, router = members(cell)
    placed = [*((each, nodes[at % len(nodes)]) for at, each in enumerate(workers)), (router, nodes[0])]
    peers = tuple(
        Address(
            each.role,
            f"10.0.0.{node}" if len(nodes) > 1 else "127.0.0.1",
            tuple(port + 100 * at + offset for offset in range(port_count(each.cell))),
        )
        for at, (each, node) in enumerate(placed)
    )
    processes = []
    for (each, node), peer in zip(placed, peers, strict=True):
        placement = Placement(peer.ports, host=peer.host, peers=peers)
        launch = registry.backend_for(each.cell).command(each.cell, placement).launch()
        where = {"host": f"node-{node}", "url": peer.url, "gpus": list(range(each.cell.gpus.count))}
        started = {"argv": launch.argv, "env": launch.env, "image_digest": each.cell.image or IMAGE}
        processes.append(ProcessRecord(name=each.name, role=each.role, **where, **started))
    decode = next(each for each in processes if each.role == "decode")
    gpus = [result().used.gpus[index] for each in processes for index in each.gpus]
    used = {"processes": processes, "argv": decode.argv, "env": decode.env, "gpus": gpus}
    return result(*outcomes, cell=cell.id, backend=backend, day=day, used=used, definition=definition(cell))


def hostile():
    """A result with markup in every text that a log, a model or a user can reach."""
    why = fault(cause=HOSTILE, evidence=HOSTILE, advice=HOSTILE, log_tail=[HOSTILE, "::error::tail"])
    regressed = scored(0.9, paired=flipped(HOSTILE, HOSTILE, HOSTILE))
    regressed.judgement.notes = [HOSTILE]
    used = {"host": HOSTILE, "changed_settings": {HOSTILE: {"requested": 1, "effective": HOSTILE}}}
    outcomes = (regressed, point(name="=cmd()<b>", samples=5), failed("chat", why, repro="::error::repro"))
    return result(*outcomes, used=used, notes=[HOSTILE, "::error::note"])


def write(root, stored, *parts):
    """Gives the cell's folder; `parts` lead to an earlier attempt's."""
    folder = root.joinpath(stored.cell, *parts)
    write_atomically(folder / RESULT, stored.model_dump_json())
    return folder


def sweep(root):
    """A week of one model on three backends, with a bad node, and a second model. Gives `root`."""

    def healthy(speed):
        floors = {1: 200, 8: 1200, 32: 3200}
        points = [
            point(c, speed=speed, floor=floor, baseline=True, samples=60) for c, floor in floors.items()
        ]
        return [scored(0.95 + speed / 200), *points]

    for day in range(6):
        ran = (
            [failed(why=fault(Verdict.NODE, "GPU 3 holds 41 GB"))] if day % 3 == 1 else healthy(1 - day / 50)
        )
        used = {"host": f"node-{day % 3 + 1}"}
        write(root, result(*ran, day=day, used=used), "attempts", str(day + 1))
    crash = failed("8k1k-c32", kind="perf", name="8k1k", concurrency=32, activity=activity(25))
    forced = [point(concurrency, speed=1.7) for concurrency in (1, 8, 32)]
    unfit = failed(why=fault(Verdict.SKIPPED, "needs 8 x gfx950, found no GPU"))
    for stored in (
        result(*healthy(1), day=6, notes=["The weights came from the shared folder."]),
        result(*healthy(1.2)[:3], crash, cell="kimi_k3-sglang", backend="sglang", day=6),
        result(
            *forced, cell="kimi_k3-sglang_dspark", backend="sglang", day=6, used={"forced_acceptance": 2.5}
        ),
        result(scored(0.9, paired=flipped()), *healthy(0.8)[1:], cell="kimi_k3-atom", backend="atom", day=6),
        result(*healthy(2), cell="small-offload", day=6, definition={"offload": {"tier": "lmcache"}}),
        result(unfit, cell="small-atom", backend="atom", day=6, phases={}),
    ):
        write(root, stored)
    return root
