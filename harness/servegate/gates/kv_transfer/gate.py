"""KV really moves from prefill to decode: one test for a cell with roles."""

from collections.abc import Collection, Iterable, Sequence

from servegate.catalog.cell import Cell
from servegate.catalog.roles import DECODE, PREFILL, ROUTER
from servegate.gates.base import Case, Gate, Service, not_applicable
from servegate.gates.judgement import JudgementBuilder
from servegate.gates.kv_transfer.measurement import KvTransfer
from servegate.record.judgement import Check, Judgement
from servegate.record.verdict import Verdict
from servegate.registry import backend_for
from servegate.text import number

_RECOMPUTED = 0.1
"""The share of the prompts that decode may compute. It does compute each one's last token."""
_ADVICE = "Look for a failed transfer in the workers' logs, and check the transport's devices and variables."


class KvTransferGate(Gate[KvTransfer]):
    """It has no key of its own. No score would show a recomputed prompt."""

    name = "kv_transfer"
    marker = "accuracy"
    settings_type = None
    measurement_type = KvTransfer
    order = 5
    precondition = True

    @classmethod
    def cases(cls, cell: Cell) -> Iterable[Case]:
        return [Case(cls.name, cls.name, agentic=cell.agentic, seconds=10)] if cell.roles else []

    def measure(self, service: Service) -> KvTransfer:
        from servegate.backends.disaggregation import Disaggregation
        from servegate.gates.kv_transfer.proof import prove_transfer

        backend = backend_for(self.cell)
        if not (service.workers and isinstance(backend, Disaggregation)):
            raise not_applicable("with --cell-url the workers are unknown, so their counters cannot be read")
        return prove_transfer(service, backend)

    def judge(self, measured: KvTransfer, checks: Collection[str]) -> Judgement:
        return judge_transfer(measured)

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> list[str]:
        return ["check    kv_transfer: decode gets its KV from prefill"]


def judge_transfer(measured: KvTransfer) -> Judgement:
    builder, (verdict, role, text) = JudgementBuilder(), _finding(measured)
    basis = "inconclusive" if verdict is None else "threshold"
    builder.add(Check(metric="kv_moved", gate=basis, verdict=verdict or Verdict.PASSED, text=text), _ADVICE)
    if idle := [each.name for each in measured.workers if each.prompt_tokens == 0]:
        builder.notes.append(f"The router sent none of the prompts to {', '.join(idle)}.")
    return builder.close().model_copy(update={"role": role})


def _finding(proof: KvTransfer) -> tuple[Verdict | None, str | None, str]:
    """The verdict, or None where the counters cannot tell; the role at fault; and the reason."""
    tokens, moved = proof.prompt_tokens, proof.total("moved")
    for worker in (each for each in proof.workers if each.role == DECODE):
        served, computed = worker.prompt_tokens or tokens, worker.computed_tokens or 0
        # Where decode counts what it has received, it has computed the rest.
        if proof.unit == "tokens" and worker.prompt_tokens and proof.total("moved", DECODE) is not None:
            computed = max(computed, served - (worker.moved or 0))
        if computed > _RECOMPUTED * served:
            return (
                Verdict.REGRESSED,
                DECODE,
                f"{worker.name} recomputed {computed:.0f} of {served:.0f} prompt tokens",
            )
    if proof.total("prompt_tokens", PREFILL) == 0 and proof.total("prompt_tokens", DECODE):
        return Verdict.REGRESSED, ROUTER, f"none of {proof.prompts} prompts reached a prefill worker"
    if moved == 0:
        return Verdict.REGRESSED, PREFILL, f"no KV moved for {proof.prompts} prompts"
    if moved is None:
        return (
            None,
            None,
            "the engine has no counter of the KV that it moves, and none shows a recomputed prompt",
        )
    return Verdict.PASSED, None, f"{number(moved)} {proof.unit} of KV moved for {tokens} prompt tokens"
