"""What the proof of a KV offload tier found, and its judgement."""

from collections.abc import Collection

from servegate.gates.judgement import JudgementBuilder
from servegate.record.judgement import Check, Judgement
from servegate.record.result import Measurement
from servegate.record.verdict import Verdict

CHECKS = ("host_hits", "answers")
_ENLARGE = (
    "Enlarge the tier (offload.gb, offload.dram_share or --hicache-ratio) to a few times the GPU's KV pool, "
    "on a server that servegate starts. Until then a full tier cannot be told from a disconnected one."
)


class OffloadProof(Measurement):
    prompts: int
    pushed_tokens: int
    """Tokens sent to push the prompts out of the GPU's cache."""
    host_hits: float | None
    """Growth of the host tier's hit counter when they were asked again."""
    answers_held: int
    problems: list[str] = []
    """Why the proof could not be carried out."""
    stored_tokens: int = 0
    """All that the proof sent. A smaller tier may have dropped the prompts to make room."""
    tier_tokens: int | None = None
    """What the host tier is sure to hold: 0 where its size is unknown, None where nobody looked."""

    def figures(self) -> dict[str, float | None]:
        return {"host_hits": self.host_hits}


def judge_offload(proof: OffloadProof, checks: Collection[str] = CHECKS) -> Judgement:
    """The host tier must have served the prompts that left the GPU, and served them right."""
    builder = JudgementBuilder()
    for problem in proof.problems or ([] if proof.prompts else ["the proof asked nothing"]):
        builder.add(Check(metric="validity", gate="threshold", verdict=Verdict.INVALID, text=problem))
    if not builder.checks and "host_hits" in checks and (doubt := _may_have_dropped(proof)):
        builder.add(Check(metric="validity", gate="threshold", verdict=Verdict.INVALID, text=doubt), _ENLARGE)
    if builder.checks:
        return builder.close("threshold", "")

    hits = Check(metric="host_hits", gate="threshold", verdict=Verdict.PASSED, text="", value=proof.host_hits)
    advice = "Check in the server's log that the connector loaded, and that its stores succeed."
    if proof.host_hits is None:
        hits.verdict, hits.text = Verdict.INVALID, "the host tier's hit counter is unavailable"
        advice = "Without it nothing shows that the tier worked. Turn the engine's metrics on."
    elif proof.host_hits > 0:
        hits.text = f"the host tier's hit counter rose by {proof.host_hits:.0f}"
    else:
        hits.verdict = Verdict.REGRESSED
        hits.text = (
            f"the host tier never hit: {proof.prompts} prompts were asked again after "
            f"{proof.pushed_tokens} tokens had pushed them out of the GPU"
        )
    if "host_hits" in checks:
        builder.add(hits, advice)
    held = Check(
        metric="answers_held",
        gate="threshold",
        verdict=Verdict.PASSED if proof.answers_held >= proof.prompts else Verdict.REGRESSED,
        text=f"{proof.answers_held} of {proof.prompts} answers held after the reload",
        value=proof.answers_held,
        limit=proof.prompts,
    )
    if "answers" in checks:
        builder.add(held, "The tier may give back damaged KV. Check its dtype, block size and chunk size.")
    return builder.close()


def _may_have_dropped(proof: OffloadProof) -> str | None:
    """A healthy tier that stores every prefill makes room for the push by dropping the prompts."""
    if proof.host_hits != 0 or proof.tier_tokens is None or proof.tier_tokens >= proof.stored_tokens:
        return None
    size = f"it is sure to hold only {proof.tier_tokens}" if proof.tier_tokens else "its size is unknown"
    return f"the host tier did not hit, but may be too small for {proof.stored_tokens} tokens: {size}"
