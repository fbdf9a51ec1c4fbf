"""Judges a perf point: first whether it can be trusted, then against its limits and its baseline."""

import math

from pydantic import JsonValue

from servegate.gates.baseline import Baseline, differences
from servegate.gates.judgement import (
    BASELINE_ADVICE,
    EPSILON,
    LIMIT_ADVICE,
    JudgementBuilder,
    figure,
    figures,
)
from servegate.gates.workloads.band import (
    FIXED_BANDS,
    OBJECTIVE_BANDS,
    SEARCH_BANDS,
    Band,
    Noise,
    band,
    higher_is_better,
)
from servegate.gates.workloads.measurement import ENOUGH_REQUESTS, Perf, PointBaseline
from servegate.gates.workloads.spec import THROUGHPUTS, Workload
from servegate.record.activity import Counters
from servegate.record.judgement import Check, GateBasis, Judgement
from servegate.record.verdict import Verdict

READ_ROWS = "Read their errors in requests.jsonl, and server.log."
OVERLOADED = f"Lower the rate, or find what the server can take with a `search`. {LIMIT_ADVICE}"


def judge_perf(
    spec: Workload,
    perf: Perf,
    *,
    test: str,
    points: int,
    conditions: dict[str, JsonValue],
    baseline: Baseline | None,
    counters: Counters,
) -> Judgement:
    """`points` is how many the cell has: they share one allowance of false alarms."""
    builder = JudgementBuilder()
    _check_validity(builder, spec, perf, counters)
    if builder.checks:
        return builder.close("none", "")

    _check_limits(builder, spec, perf)
    if perf.overload and not any(check.verdict.red for check in builder.checks):
        builder.notes.append(f"{_overloaded(perf).capitalize()}.")
    gate: GateBasis = "threshold" if builder.checks else "none"
    reasons = [check.text for check in builder.checks]
    stored = baseline.entries("perf") if baseline else {}
    if baseline and test not in stored:
        builder.notes.append(f"The baseline has no point `{test}`; add one with `servegate baseline add`.")
    elif baseline and (differing := differences(stored[test].protocol, conditions)):
        reasons.append(builder.not_compared(differing))
        gate = "inconclusive" if gate == "none" else gate
    elif baseline and perf.overload:
        text = f"{_overloaded(perf)}; the baseline's runs kept up"
        builder.add(
            Check(metric="overload", gate="baseline", verdict=Verdict.REGRESSED, text=text), BASELINE_ADVICE
        )
    elif baseline:
        gate, reason = _check_baseline(builder, stored, test, perf, points)
        reasons.append(reason)
    return builder.close(
        gate, "; ".join(reasons) or f"{'overloaded' if perf.overload else 'measured'}, ungated"
    )


def _overloaded(perf: Perf) -> str:
    return f"the server was overloaded at {perf.rate:g} requests a second: {perf.overload}"


def _check_validity(builder: JudgementBuilder, spec: Workload, perf: Perf, counters: Counters) -> None:
    def refuse(metric: str, text: str, advice: str, value: float | None = None) -> None:
        check = Check(metric=metric, gate="none", verdict=Verdict.INVALID, text=text, value=value)
        builder.add(check, advice)

    for problem in perf.problems:
        refuse("validity", problem, READ_ROWS if perf.failed_requests else "")
    if perf.failed_requests and not (perf.agentic or spec.allows_failures(perf.rate or perf.concurrency)):
        text = f"{perf.failed_requests} of {perf.requests} requests failed"
        refuse("failed_requests", text, READ_ROWS, perf.failed_requests)
    if perf.requests == 0:
        refuse("requests", "no request was measured", "Read the server's log.")
    elif (common := spec.shared_tokens()) and counters.prefix_hits:
        answered = max(1, perf.answered)
        sent = sum(step.sent for step in perf.search.steps) if perf.search else perf.requests
        shared = min(common, 0.75 * perf.input_tokens / answered or common) * sent
        # A preempted request finds its own tokens in the cache when it resumes.
        resumed = (counters.preemptions or 0) * (perf.input_tokens + perf.output_tokens) / answered
        if counters.prefix_hits > shared + resumed:
            refuse(
                "prefix_hits",
                f"the prefix cache served {counters.prefix_hits:.0f} tokens of {perf.input_tokens}, "
                "on a workload whose prompts share no prefix",
                "Cached prompts skip the prefill that this point measures. Check that nothing else uses "
                "the server, or turn prefix caching off.",
                counters.prefix_hits,
            )


def _check_limits(builder: JudgementBuilder, spec: Workload, perf: Perf) -> None:
    for setting, sign in (("at_least", 1), ("at_most", -1)):
        for metric, limit in spec.limits_at(setting, perf.rate or perf.concurrency).items():
            value = perf.metrics.get(metric)
            check = Check(metric=metric, gate="threshold", verdict=Verdict.INVALID, text="", limit=limit)
            kind, side = ("floor", "below") if sign > 0 else ("ceiling", "above")
            # Only a throughput that was reached all the same is no property of how long the overload lasted.
            if perf.overload and not (sign > 0 and metric in THROUGHPUTS and (value or 0) >= limit):
                check.value, check.verdict = value, Verdict.REGRESSED
                check.text = f"{_overloaded(perf)}, so {metric} misses its {kind} of {figure(limit)}"
                builder.add(check, OVERLOADED)
                continue
            if value is None or not math.isfinite(value):
                check.text = f"{metric} is unavailable, so its {kind} of {figure(limit)} cannot be checked"
                builder.add(check, f"Remove `{setting}.{metric}`, or run where it can be measured.")
                continue
            met = sign * (value - limit) >= -EPSILON * abs(limit)
            shown, edge = figures(value, limit)
            check.value, check.verdict = value, Verdict.PASSED if met else Verdict.REGRESSED
            check.text = f"{metric} {shown} {'meets' if met else f'is {side}'} its {kind} of {edge}"
            builder.add(check, LIMIT_ADVICE)
            if (statistic := metric[:3]) in perf.thin_percentiles and "itl" not in metric:
                builder.notes.append(
                    f"{metric} rests on only {perf.answered} requests, "
                    f"and a {statistic} needs {ENOUGH_REQUESTS[statistic]}."
                )


def _check_baseline(
    builder: JudgementBuilder, stored: dict[str, PointBaseline], test: str, perf: Perf, points: int
) -> tuple[GateBasis, str]:
    """Adds a check for each gated metric, and gives the gate and the reason of a pass."""
    changes, noisy, suspect = [], [], False
    for metric, fixed in (SEARCH_BANDS if perf.search else FIXED_BANDS | OBJECTIVE_BANDS).items():
        values, value = stored[test].values(metric), perf.metrics.get(metric)
        if not values:
            continue
        if value is None or not math.isfinite(value):
            text = f"{metric} is in the baseline, but could not be measured now"
            builder.add(
                Check(metric=metric, gate="baseline", verdict=Verdict.INVALID, text=text), BASELINE_ADVICE
            )
            continue
        noise = Noise.pooled(point.values(metric) for point in stored.values())
        edges = band(metric, values.values(), noise, points)
        check = _check_band(builder, metric, value, edges)
        change = value / edges.reference - 1
        changes.append(f"{metric} {change:+.1%} ({'fixed ' * edges.fixed}band {edges.width:.0%})")
        if check.gate == "inconclusive":
            noisy.append(metric)
            suspect |= (-change if higher_is_better(metric) else change) > fixed
    if not changes:
        return "inconclusive", "the baseline has none of the gated metrics"
    summary = ", ".join(changes)
    if noisy:
        builder.notes.append(
            f"The baseline is too noisy to gate {', '.join(noisy)}: add runs to it, or raise `requests`."
        )
    if suspect or 2 * len(noisy) > len(changes):
        return "inconclusive", f"noise too large to tell: {summary}"
    return "baseline", f"no worse than the baseline: {summary}"


def _check_band(builder: JudgementBuilder, metric: str, value: float, edges: Band) -> Check:
    sign = 1 if higher_is_better(metric) else -1
    change = value / edges.reference - 1
    side = "below" if change < 0 else "above"
    moved = f"{metric} {figure(value)} is {abs(change):.1%} {side} the baseline's {figure(edges.reference)}"
    allowed = f"{edges.width:.1%} ({edges.basis})"
    check = Check(metric=metric, gate="baseline", verdict=Verdict.PASSED, text=f"{moved}, within {allowed}")
    check.value, check.limit, check.reference = value, edges.worse, edges.reference
    if sign * (value - edges.worse) < -EPSILON * edges.worse:
        check.verdict, check.text = Verdict.REGRESSED, f"{moved}, worse than the allowed {allowed}"
    elif sign * (value - edges.better) > 0:
        check.text = f"{moved}, a clear gain beyond {allowed}"
        builder.notes.append(
            f"A clear gain: {moved}. `servegate baseline add --replace` makes it the baseline."
        )
    elif edges.too_noisy:
        check.gate, check.text = "inconclusive", f"{moved}; noise too large to tell within {allowed}"
    builder.add(check, BASELINE_ADVICE)
    return check
