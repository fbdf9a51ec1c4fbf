"""How often the gates raise a false alarm, and how often they catch a regression.

Seeded runs are drawn and handed to `judge_accuracy` and `judge_perf`, with a fresh baseline in each trial.
Two fixed rules see the same runs. Exits 1 if a target is missed by more than Monte Carlo error.
"""

import argparse
import math
import sys
from dataclasses import dataclass

import numpy as np

from servegate.gates.accuracy.baseline import TaskBaseline
from servegate.gates.accuracy.judgement import judge_accuracy
from servegate.gates.accuracy.measurement import Accuracy, Answer
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.gates.baseline import Baseline
from servegate.gates.workloads.judgement import judge_perf
from servegate.gates.workloads.measurement import Perf, PointBaseline
from servegate.gates.workloads.spec import Workload
from servegate.record.activity import Counters
from servegate.record.verdict import Verdict

QUESTIONS = 1319
SCORE = 0.96
POINTS = 8
METRICS = ("output_tok_s", "median_ttft_ms", "median_tpot_ms")
TRTLLM_MARGIN = 1.645 * math.sqrt(2 * 0.5**2 / QUESTIONS)
"""Its two-sample z-test for gsm8k: alpha 0.05, sigma 50 points."""
FIXED_BAND = 0.05
FALSE_ALARMS = 0.01
COUNTERS = Counters()

ANSWERS = [
    [
        Answer(index=index, question="", target="", text="-", extracted="", correct=right)
        for right in (False, True)
    ]
    for index in range(QUESTIONS)
]


@dataclass(frozen=True)
class AccuracyCase:
    """Some questions are a coin toss in each run; the rest are always right or always wrong."""

    label: str
    runs: int
    loss: float
    target: float | None
    sd: float = 0.19
    flipped: float = 0
    """The share of steady answers that a new image turns, half of them each way."""
    by_chance: bool = False
    """Each flip's direction is a coin toss, so the two ways match only on average."""

    def trial(self, rng: np.random.Generator, regressed: bool) -> tuple[bool, bool | None, bool]:
        coins = round((2 * self.sd / 100 * QUESTIONS) ** 2)
        steady = round(SCORE * QUESTIONS - coins / 2)
        runs = np.zeros((self.runs + 1, QUESTIONS), dtype=bool)
        runs[:, :steady] = True
        runs[:, -coins:] = rng.random((self.runs + 1, coins)) < 0.5
        *earlier, now = runs
        flips = 2 * round(self.flipped * QUESTIONS / 2)
        down = rng.binomial(flips, 0.5) if self.by_chance else flips // 2
        now[steady : steady + flips - down] = True
        now[: down + regressed * round(self.loss / 100 * QUESTIONS)] = False

        marks = {str(n): [np.where(run, b".", b"x").tobytes().decode()] for n, run in enumerate(earlier)}
        score, reference = float(now.mean()), float(np.mean(earlier))
        counts = dict.fromkeys(("questions", "planned", "total"), QUESTIONS)
        judgement = judge_accuracy(
            AccuracyTask(task="gsm8k"),
            Accuracy(protocol={}, score=score, truncated=0, empty=0, answers_file="", **counts),
            [both[right] for both, right in zip(ANSWERS, now.tolist(), strict=True)],
            name="gsm8k",
            baseline=Baseline(cell="simulated", accuracy={"gsm8k": TaskBaseline(protocol={}, runs=marks)}),
            speculation=None,
            counters=COUNTERS,
            shortened=False,
        )
        return (
            judgement.verdict is Verdict.REGRESSED,
            score < reference - TRTLLM_MARGIN,
            score < reference * (1 - FIXED_BAND),
        )

    @property
    def change(self) -> str:
        return f"{self.loss:g} point{'s' * (self.loss != 1)} lost"


@dataclass(frozen=True)
class PerfCase:
    """Log-normal noise. A share `correlation` of it is common to all of a run's points and metrics."""

    label: str
    target: float | None
    runs: int = 5
    ttft_sd: float = 0.01
    correlation: float = 0
    slower: float = 0.05

    def trial(self, rng: np.random.Generator, regressed: bool) -> tuple[bool, bool | None, bool]:
        common = rng.standard_normal((self.runs + 1, 1, 1))
        own = rng.standard_normal((self.runs + 1, POINTS, len(METRICS)))
        noise = math.sqrt(self.correlation) * common + math.sqrt(1 - self.correlation) * own
        # In time per unit of work, so that larger is worse for all three.
        times = np.exp(noise * (0.01, self.ttft_sd, 0.01))
        times[-1] *= 1 + regressed * self.slower
        values = times ** (-1, 1, 1)
        *earlier, now = ([dict(zip(METRICS, point, strict=True)) for point in run] for run in values.tolist())

        stored = {
            str(point): PointBaseline(protocol={}, runs={str(n): run[point] for n, run in enumerate(earlier)})
            for point in range(POINTS)
        }
        baseline = Baseline(cell="simulated", perf=stored)
        flagged = any(
            judge_perf(
                Workload(),
                Perf(protocol={}, concurrency=1, requests=1, failed_requests=0, metrics=metrics),
                test=str(point),
                points=POINTS,
                conditions={},
                baseline=baseline,
                counters=COUNTERS,
            ).verdict
            is Verdict.REGRESSED
            for point, metrics in enumerate(now)
        )
        worse = (values[-1] / values[:-1].mean(axis=0) - 1) * (-1, 1, 1)
        return flagged, None, bool((worse > FIXED_BAND).any())

    @property
    def change(self) -> str:
        return f"all {self.slower:.0%} slower"


Case = AccuracyCase | PerfCase

REQUIRED: tuple[Case, ...] = (
    AccuracyCase("accuracy, sd 0.19 points, 1 baseline run", runs=1, loss=1.5, target=0.9),
    AccuracyCase("accuracy, sd 0.19 points, 5 runs", runs=5, loss=1, target=0.75),
    AccuracyCase("new image flips 2%, as many each way, 1 run", runs=1, loss=2, target=0.9, flipped=0.02),
    AccuracyCase("new image flips 2%, as many each way, 5 runs", runs=5, loss=2, target=0.9, flipped=0.02),
    PerfCase("perf, sd 1%, 5 runs, 8 points", target=0.9),
    PerfCase("the same, noise correlated at 0.9", target=0.8, correlation=0.9),
    PerfCase("perf, sd 1% but TTFT 5%, 5 runs", target=None, ttft_sd=0.05),
)
HARDER: tuple[Case, ...] = (
    AccuracyCase(
        "flips 2%, each way by chance, 1 run", runs=1, loss=2, target=None, flipped=0.02, by_chance=True
    ),
    AccuracyCase(
        "flips 2%, each way by chance, 5 runs", runs=5, loss=2, target=None, flipped=0.02, by_chance=True
    ),
    PerfCase("perf, TTFT sd 5% and correlated at 0.9", target=None, ttft_sd=0.05, correlation=0.9),
    PerfCase("perf, TTFT sd 5%, 1 run", target=None, runs=1, ttft_sd=0.05, slower=0.15),
)


def rates(case: Case, regressed: bool, trials: int, seed: int) -> list[float | None]:
    """How often each rule flagged: ours, TensorRT-LLM's margin, the fixed band."""
    rng = np.random.default_rng([seed, regressed, *case.label.encode()])
    flags = zip(*(case.trial(rng, regressed) for _ in range(trials)), strict=True)
    return [None if rule[0] is None else rule.count(True) / trials for rule in flags]


def error(rate: float, trials: int) -> float:
    """Two standard errors."""
    return 2 * math.sqrt(rate * (1 - rate) / trials)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--trials", type=int, default=2000, help="healthy trials a row; a quarter as many regress"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    healthy, damaged = max(1, args.trials), max(1, args.trials // 4)

    print(f"False alarms in {healthy} trials / regressions caught in {damaged}; seed {args.seed}.\n")
    print("| case | regression | servegate | TensorRT-LLM's margin | fixed 5% band | target |")
    print("|---|---|---|---|---|---|")
    missed = False
    for case in REQUIRED + HARDER:
        alarms, caught = rates(case, False, healthy, args.seed), rates(case, True, damaged, args.seed)
        cells = ["" if a is None else f"{a:.1%} / {c:.0%}" for a, c in zip(alarms, caught, strict=True)]
        target = "none"
        if case in REQUIRED:
            met = alarms[0] <= FALSE_ALARMS + error(FALSE_ALARMS, healthy)
            target = f"{FALSE_ALARMS:.0%}"
            if case.target:
                met &= caught[0] >= case.target - error(case.target, damaged)
                target += f" / {case.target:.0%}"
            target += ": met" if met else ": MISSED"
            missed |= not met
        print(f"| {' | '.join([case.label, case.change, *cells, target])} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
