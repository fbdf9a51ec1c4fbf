"""A gate on your own prompts: each reply must hold the text that you expect."""

from collections.abc import Collection

from pydantic import Field, JsonValue, PositiveInt

from servegate import ext


class GoldenPrompts(ext.Spec):
    """What a cell may say under `golden`."""

    prompts: dict[str, str] = Field(min_length=1)
    max_tokens: PositiveInt = 16
    threshold: float | None = Field(default=None, ge=0, le=1)


class GoldenScore(ext.Measurement):
    """Stored in result.json. Each number becomes a junit property, and goes into the baseline."""

    matched: float
    asked: int
    missed: list[str]


class GoldenGate(ext.Gate[GoldenScore]):
    name = "golden"
    settings_type = GoldenPrompts
    measurement_type = GoldenScore
    baseline_type = ext.BaselineEntry
    checks = ("threshold", "baseline")
    summary = ext.Summary("Golden prompts", "matched", columns={"Matched": "{matched}", "Asked": "{asked}"})

    settings: GoldenPrompts

    def measure(self, service: ext.Service) -> GoldenScore:
        prompts, budget = self.settings.prompts, self.settings.max_tokens
        missed = [
            prompt
            for prompt, expected in prompts.items()
            if expected not in service.complete({"prompt": prompt, "max_tokens": budget}).text
        ]
        protocol: dict[str, JsonValue] = {"prompts": dict(prompts), "max_tokens": budget}
        matched = (len(prompts) - len(missed)) / len(prompts)
        return GoldenScore(protocol=protocol, matched=matched, asked=len(prompts), missed=missed)

    def judge(self, measured: GoldenScore, checks: Collection[str]) -> ext.Judgement:
        builder = ext.JudgementBuilder()
        advice = f"Look at the replies to {', '.join(map(repr, measured.missed[:3]))}."
        if "threshold" in checks and self.settings.threshold is not None:
            builder.add(_at_least(measured.matched, self.settings.threshold), advice)
        if "baseline" in checks and self.stored:
            if changed := ext.differences(self.stored.protocol, measured.protocol):
                builder.not_compared(changed)
            else:
                worst = min(self.stored.values("matched").values())
                builder.add(_at_least(measured.matched, worst, from_baseline=True), advice)
        return builder.close()

    def lacking_limit(self) -> str | None:
        return "`golden.threshold`" if self.settings.threshold is None else None


def _at_least(matched: float, floor: float, *, from_baseline: bool = False) -> ext.Check:
    met, what = matched >= floor, "the baseline's worst run" if from_baseline else "the threshold"
    relation = "meets" if met else "is below"
    return ext.Check(
        metric="matched",
        gate="baseline" if from_baseline else "threshold",
        verdict=ext.Verdict.PASSED if met else ext.Verdict.REGRESSED,
        text=f"{matched:.0%} of the prompts matched, which {relation} {what} of {floor:.0%}",
        value=matched,
        limit=floor,
        reference=floor if from_baseline else None,
    )
