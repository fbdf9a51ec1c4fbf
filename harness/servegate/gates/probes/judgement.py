"""The verdict on a probe."""

from collections.abc import Collection
from itertools import combinations
from statistics import median

from servegate.gates.baseline import differences
from servegate.gates.judgement import BASELINE_ADVICE, JudgementBuilder, figure, figures
from servegate.gates.probes.measurement import LogprobBaseline, Logprobs, Probe
from servegate.record.judgement import Check, GateBasis, Judgement
from servegate.record.verdict import Verdict

NOISE, DECODE, BASELINE = "noise", "decode_distance", "distance"
_TRIGGERS = {NOISE: "batch", DECODE: "decode", BASELINE: "baseline"}
_ADVICE = "`servegate serve CELL` leaves the server up, and curl can send it the saved request."
# docs/probes.md has the measurements behind these four.
_DECODE_TIMES, _DECODE_LEAST = 3, 0.15
_BASELINE_TIMES, _BASELINE_LEAST = 2, 0.06
_MOST_NOISE = 0.5


def judge_probe(probe: Probe, checks: Collection[str], stored: LogprobBaseline | None) -> Judgement:
    builder = JudgementBuilder()
    for text in probe.failures if "control" in checks else ():
        builder.add(Check(metric="control", gate="threshold", verdict=Verdict.REGRESSED, text=text), _ADVICE)
    if probe.logprobs:
        _judge_logprobs(builder, probe, probe.logprobs, checks, stored)
        judgement = builder.close("inconclusive" if builder.notes else None)
    elif probe.untold:
        builder.notes += [] if probe.failures else [f"The probe cannot tell, as {probe.untold}."]
        judgement = builder.close("inconclusive", probe.untold)
        judgement.advice = (
            judgement.advice or "Try the probe's other `api`, or leave the probe out of this cell."
        )
    elif "control" in checks:
        judgement = builder.close("threshold", "nothing did worse than its control")
    else:
        judgement = builder.close()
    if any(check.verdict.red and check.metric not in (NOISE, BASELINE) for check in judgement.checks):
        judgement.evidence = probe.evidence
    return judgement


def trigger_of(probe: Probe, judgement: Judgement | None) -> str:
    red = [check.metric for check in judgement.checks if check.verdict.red] if judgement else []
    return probe.trigger or next((_TRIGGERS[metric] for metric in red if metric in _TRIGGERS), "")


def _judge_logprobs(
    builder: JudgementBuilder,
    probe: Probe,
    now: Logprobs,
    checks: Collection[str],
    stored: LogprobBaseline | None,
) -> None:
    differing = differences(stored.protocol, probe.protocol) if stored else []
    runs = list(stored.runs.values()) if stored and not differing else []
    if "control" in checks:
        noise = max((max(run.noise, run.decode) for run in runs), default=None)
        limit = max(_DECODE_LEAST, _DECODE_TIMES * (now.noise if noise is None else noise))
        if noise is not None:
            advice = "Suspect the kernels that are chosen by batch size, and padding."
            builder.add(
                _check(NOISE, "threshold", "a batch moves the logprobs by {}", now.noise, limit), advice
            )
        elif now.noise > _MOST_NOISE:
            builder.notes.append(
                f"Batching alone moves the logprobs by {figure(now.noise, 2)}, which would hide a fault."
            )
        advice = (
            "Suspect what only decode uses: graphs, decode kernels, the KV cache's dtype, speculation. "
            "If this is normal for the cell, `servegate baseline add --allow-regressed` stores it."
        )
        builder.add(
            _check(DECODE, "threshold", "decode's logprobs differ from prefill's by {}", now.decode, limit),
            advice,
        )
    if not (stored and "baseline" in checks):
        return
    apart = [found for run in runs if (found := now.distance(run)) is not None]
    if not apart:
        builder.not_compared(differing or ["the passages now split into other tokens"])
        return
    # The baseline's noise alone: a server that has turned noisy must not widen its own limit.
    seen = [*(run.noise for run in runs), *(run.decode for run in runs)]
    seen += [one.distance(other) or 0 for one, other in combinations(runs, 2)]
    limit = max(_BASELINE_LEAST, _BASELINE_TIMES * max(seen))
    advice = f"The weights, their quantisation or a prefill kernel has changed. {BASELINE_ADVICE}"
    builder.add(
        _check(BASELINE, "baseline", "the logprobs differ from the baseline's by {}", median(apart), limit),
        advice,
    )


def _check(metric: str, gate: GateBasis, text: str, value: float, limit: float) -> Check:
    verdict = Verdict.PASSED if value <= limit else Verdict.REGRESSED
    text = f"{text} (limit {{}})".format(*figures(round(value, 6), round(limit, 6)))
    return Check(metric=metric, gate=gate, verdict=verdict, text=text, value=value, limit=limit)
