"""One test's facts as junit properties, from which every text view is built."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import get_args

from servegate.analysis.topology import defined
from servegate.catalog.names import is_pinned
from servegate.gates.baseline import finite
from servegate.record.judgement import GateBasis, Judgement
from servegate.record.result import OWN, Outcome, Result
from servegate.record.verdict import Verdict
from servegate.registry import gate_of_kind, gates
from servegate.reports.failure import blamed_node, blamed_role, is_test_error, other_culprit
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
        "evidence": fault.evidence if fault else "; ".join(judgement.evidence if judgement else ()),
        "advice": outcome.advice,
        "whose": other_culprit(result, outcome),
        "role": blamed_role(outcome),
        "quick_check": "passed" if result.quick_check_passed else "",
        "node": blamed_node(result, outcome),
        "slurm_job": used.slurm_job or "",
        "started": result.started.isoformat(),
        "artifacts": shown(folder) if folder else "",
    }
    if gate := gate_of_kind(outcome.kind):
        texts |= {name: text for name, text in gate.properties(outcome).items() if name not in texts}
    if stop := result.shutdown:
        texts |= {"shutdown": stop.verdict.value, "shutdown_cause": stop.cause}
        texts |= {"shutdown_evidence": stop.evidence, "shutdown_advice": stop.advice}
        node = stop.host or used.host
        texts |= {"shutdown_role": stop.role or "", "shutdown_node": "" if node == texts["node"] else node}
    lists = {
        "marks": marks(result, outcome),
        "changed_settings": [
            f"{name}: asked {json.dumps(setting.requested)}, got {json.dumps(setting.effective)}"
            for name, setting in used.changed_settings.items()
        ],
        "attempts": [
            f"{each.fault.verdict}{f' on {each.host}' if each.host else ''}: {each.fault.cause}"
            for each in result.attempts
            if each.test == outcome.test
        ],
        "notes": [
            *_unknown(outcome),
            *(judgement.notes if judgement else ()),
            *(outcome.measurement.notes if outcome.measurement else ()),
        ],
        "cell_notes": [*result.notes, str(result.definition.get("note") or "")],
    }
    facts = {name: printable(text, 2000 if name == "repro" else 1000) for name, text in texts.items()}
    facts |= {name: _listed(items) for name, items in lists.items()}
    # A gate's figure does not take the place of a property that every test has.
    facts |= {name: _exact(value) for name, value in figures(outcome).items() if name not in facts}
    return [(name, value) for name, value in facts.items() if value or name in ALWAYS]


def figures(outcome: Outcome) -> dict[str, float]:
    found: dict[str, float | None] = {"concurrency": outcome.concurrency, "seconds": outcome.seconds or None}
    found["rate"] = outcome.rate
    if outcome.activity:
        counters = outcome.activity.counters
        found |= {"hit_rate": counters.hit_rate, "acceptance_rate": counters.acceptance_rate}
        found["acceptance_length"] = counters.acceptance_length
    if outcome.measurement:
        found |= {name: value for name, value in outcome.measurement.figures().items() if name != "seconds"}
    if outcome.judgement:
        found |= _expectations(outcome.judgement)
    return finite(found)


def marks(result: Result, outcome: Outcome) -> list[str]:
    """What a reader must know before quoting the figures."""
    used, measured = result.used, outcome.measurement
    ran = outcome.verdict in (Verdict.PASSED, Verdict.REGRESSED) or is_test_error(outcome)
    if not (measured or ran or outcome.lacks_gate):
        return []
    unopposed = outcome.lacks_gate or ((measured or outcome.judgement) and outcome.verdict is Verdict.PASSED)
    applies = {
        "forced acceptance": used.forced_acceptance is not None,
        "ungated": unopposed and outcome.gate == "none",
        "inconclusive": outcome.gate == "inconclusive",
        **dict.fromkeys(measured.marks(outcome, used) if measured else (), True),
        "unpinned image": used.image and not is_pinned(used.image),
    }
    return [mark for mark, holds in applies.items() if holds]


def setting_apart(marks: Iterable[str]) -> list[str]:
    """The marks that make a figure of another kind than the same test's in other runs."""
    return [mark for mark in marks if mark not in ("ungated", "inconclusive", "unpinned image")]


def _unknown(outcome: Outcome) -> list[str]:
    kinds = (OWN, *(gate.kind for gate in gates().values()))
    found = (("kind", outcome.kind, kinds), ("gate", outcome.gate, get_args(GateBasis)))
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


def trusted(outcome: Outcome) -> bool:
    """The judgement counts too: `known_failure` may stand for an invalid measurement."""
    measured = (Verdict.PASSED, Verdict.REGRESSED)
    if outcome.judgement and outcome.judgement.verdict not in measured:
        return False
    return outcome.lacks_gate or outcome.verdict in (*measured, Verdict.FLAKY, Verdict.KNOWN_FAILURE)


def tier(result: Result) -> str:
    offload = result.used.offload
    return offload.tier if offload else str(defined(result, "offload", "tier") or "none")
