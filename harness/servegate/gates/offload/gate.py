"""A KV offload tier really works: one test for a cell that has one."""

import random
from collections.abc import Collection, Sequence

from servegate.backends.base import KvMemory
from servegate.backends.flags import integer
from servegate.catalog.cell import Cell
from servegate.catalog.roles import PREFILL
from servegate.gates.base import Case, Gate, Service, Summary, not_applicable
from servegate.gates.judgement import JudgementBuilder
from servegate.gates.offload.proof import OffloadProof, prove_offload
from servegate.record.judgement import Check, Judgement
from servegate.record.verdict import Verdict
from servegate.registry import backend
from servegate.text import number

CHECKS = ("host_hits", "answers")
_ENLARGE = (
    "Enlarge the tier (offload.gb, offload.dram_share or --hicache-ratio) to a few times the GPU's KV pool, "
    "on a server that servegate starts. Until then a full tier cannot be told from a disconnected one."
)


class OffloadGate(Gate[OffloadProof]):
    """It has no key of its own: a cell's `offload` is part of its launch."""

    name = "offload"
    marker = "perf"
    settings_type = None
    measurement_type = OffloadProof
    checks = CHECKS
    summary = Summary(
        details=lambda of: [f"{number(of['host_hits'])} host hits"] if "host_hits" in of else []
    )
    fixture = "offload_proof"
    test = "tests/perf/test_offload.py::test_offload"
    order = 30

    @classmethod
    def settings_of(cls, cell: Cell) -> bool:
        return cell.offloads

    def measure(self, service: Service) -> OffloadProof:
        from servegate.client.client import Client
        from servegate.diagnosis import log

        prefill = [worker for worker in service.workers if worker.member.role == PREFILL]
        if self.cell.roles and len(prefill) != 1:
            raise not_applicable(
                "the offload test needs exactly one prefill worker, started by servegate; "
                "with more, the router may send a repeated prompt to one that has not seen it"
            )
        cell, endpoint, path = self.cell, service.endpoint, self.context.folder / "server.log"
        if prefill:
            cell, endpoint, path = prefill[0].member.cell, prefill[0].endpoint, prefill[0].instance.log
        # A fresh seed: a server that was attached to may have seen an earlier run's prompts.
        proof = prove_offload(service, random.getrandbits(64))
        memory = KvMemory(
            host=service.offload,
            pool=integer(service.settings.get("kv_pool_tokens")),
            vram_bytes=sum(gpu.vram_bytes for gpu in service.gpus[: cell.gpus.count]),
            log=log.ends(path),
            metrics=Client(endpoint).fetch("/metrics"),
        )
        proof.tier_tokens = backend(cell.backend).tier_tokens(cell, memory)
        return proof

    def judge(self, measured: OffloadProof, checks: Collection[str]) -> Judgement:
        return judge_offload(measured, checks)

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> list[str]:
        """The plan has shown the tier, with the launch."""
        return []


def judge_offload(proof: OffloadProof, checks: Collection[str] = CHECKS) -> Judgement:
    """The host tier must have served the prompts that left the GPU, and served them right."""
    builder = JudgementBuilder()
    for problem in proof.problems or ([] if proof.prompts else ["no prompt was sent"]):
        builder.add(Check(metric="validity", gate="threshold", verdict=Verdict.INVALID, text=problem))
    if not builder.checks and "host_hits" in checks and (why := _may_have_dropped(proof)):
        builder.add(Check(metric="validity", gate="threshold", verdict=Verdict.INVALID, text=why), _ENLARGE)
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
        text=f"{proof.answers_held} of {proof.prompts} answers were unchanged after the reload",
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
