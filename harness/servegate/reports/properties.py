"""One test's facts as junit properties, from which every text view is built."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

from servegate.gates.workloads.spec import METRICS
from servegate.record.judgement import GateBasis, Judgement
from servegate.record.result import KINDS, Outcome, Result
from servegate.record.verdict import Verdict
from servegate.reports.failure import other_culprit
from servegate.text import printable, shown

ALWAYS = ("cell", "verdict", "gate", "image", "repro")
MOST_ITEMS = 12


def properties(result: Result, outcome: Outcome, folder: Path | None = None) -> list[tuple[str, str]]:
    """A list's items are separated by line ends. What was not measured is absent."""
    used, fault, judgement = result.used, outcome.fault, outcome.judgement
    texts = {
        "cell": result.cell,
        "verdict": outcome.verdict.value,
        "gate": outcome.gate,
        "image": used.image_digest or used.image or "",
        "repro": outcome.repro,
        "test": outcome.test,
        "kind": outcome.kind,
        "model": result.model,
        "backend": result.backend,
        "cause": outcome.cause,
        "evidence": fault.evidence if fault else "",
        "advice": outcome.advice,
        "whose": other_culprit(outcome),
        "quick_check": "passed" if result.quick_check_passed else "",
        "node": used.host,
        "slurm_job": used.slurm_job or "",
        "started": result.started.isoformat(),
        "artifacts": shown(folder) if folder else "",
    }
    if stop := result.shutdown:
        texts |= {"shutdown": stop.verdict.value, "shutdown_cause": stop.cause}
        texts |= {"shutdown_evidence": stop.evidence, "shutdown_advice": stop.advice}
    lists = {
        "marks": marks(result, outcome),
        "changed_settings": changed_settings(result),
        "attempts": [
            f"{each.fault.verdict}{f' on {each.host}' if each.host else ''}: {each.fault.cause}"
            for each in result.attempts
            if each.test == outcome.test
        ],
        "notes": [
            *_unknown(outcome),
            *(judgement.notes if judgement else ()),
            *(outcome.perf.notes if outcome.perf else ()),
        ],
        "cell_notes": [*result.notes, str(result.definition.get("note") or "")],
    }
    facts = {name: printable(text, 2000 if name == "repro" else 1000) for name, text in texts.items()}
    facts |= {name: _listed(items) for name, items in lists.items()}
    facts |= {name: _exact(value) for name, value in figures(outcome).items()}
    return [(name, value) for name, value in facts.items() if value or name in ALWAYS]


def figures(outcome: Outcome) -> dict[str, float]:
    found: dict[str, float | None] = {"concurrency": outcome.concurrency, "seconds": outcome.seconds or None}
    if outcome.activity:
        counters = outcome.activity.counters
        found |= {"hit_rate": counters.hit_rate, "acceptance_rate": counters.acceptance_rate}
        found["acceptance_length"] = counters.acceptance_length
    if accuracy := outcome.accuracy:
        found["score"] = accuracy.score if accuracy.questions else None
        found |= {"questions": accuracy.questions, "truncated": accuracy.truncated, "empty": accuracy.empty}
    if perf := outcome.perf:
        found |= {"concurrency": perf.concurrency, "requests": perf.requests}
        found["failed_requests"] = perf.failed_requests
        found |= {name: perf.metrics[name] for name in METRICS if name in perf.metrics}
    if outcome.offload:
        found["host_hits"] = outcome.offload.host_hits
    if outcome.judgement:
        found |= _expectations(outcome.judgement)
    return {name: value for name, value in found.items() if value is not None and math.isfinite(value)}


def marks(result: Result, outcome: Outcome) -> list[str]:
    """What a reader must know before quoting the figures."""
    used, accuracy, perf = result.used, outcome.accuracy, outcome.perf
    ran = outcome.verdict in (Verdict.PASSED, Verdict.REGRESSED) or other_culprit(outcome)
    if not (accuracy or perf or ran or outcome.lacks_gate):
        return []
    unopposed = outcome.lacks_gate or ((accuracy or perf) and outcome.verdict is Verdict.PASSED)
    cut = f"accuracy.{outcome.name}.limit" in used.overridden
    cut |= bool(outcome.judgement and outcome.judgement.shortened)
    applies = {
        "forced acceptance": used.forced_acceptance is not None,
        "ungated": unopposed and outcome.gate == "none",
        "inconclusive": outcome.gate == "inconclusive",
        "shortened": accuracy and cut and accuracy.planned < accuracy.total,
        "stopped early": accuracy and accuracy.questions < accuracy.planned,
        "unpinned image": used.image and "sha256:" not in used.image,
        "not comparable": perf and not perf.comparable,
    }
    return [mark for mark, holds in applies.items() if holds]


def changed_settings(result: Result) -> list[str]:
    return [
        f"{name}: asked {json.dumps(setting.requested)}, got {json.dumps(setting.effective)}"
        for name, setting in result.used.changed_settings.items()
    ]


def _unknown(outcome: Outcome) -> list[str]:
    found = (("kind", outcome.kind, KINDS), ("gate", outcome.gate, get_args(GateBasis)))
    return [f"this servegate does not know the {what} {it}" for what, it, known in found if it not in known]


def _expectations(judgement: Judgement) -> Mapping[str, float | None]:
    found: dict[str, float | None] = {}
    for check in judgement.checks:
        metric = printable(check.metric, 60)
        if check.reference is not None:
            found |= {f"{metric}_baseline": check.reference, f"{metric}_edge": check.limit}
        elif check.limit is not None and (check.verdict.red or f"{metric}_limit" not in found):
            # Of a floor and a ceiling on one metric, the one that was missed.
            found[f"{metric}_limit"] = check.limit
    if paired := judgement.paired:
        found |= {"drop": paired.drop, "drop_low": paired.interval[0], "drop_high": paired.interval[1]}
        found |= {"detectable_drop": paired.detectable, "lost": paired.lost, "gained": paired.gained}
    return found


def _listed(items: Iterable[str]) -> str:
    lines = [line for item in items if (line := printable(item))]
    if len(lines) > MOST_ITEMS:
        lines[MOST_ITEMS:] = [f"and {len(lines) - MOST_ITEMS} more in result.json"]
    return "\n".join(lines)


def _exact(value: float) -> str:
    return str(value) if isinstance(value, int) else repr(float(value))
