"""A KV offload tier really works: one test for a cell that has one."""

from __future__ import annotations

import random
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from servegate.backends.flags import integer
from servegate.catalog.cell import Cell
from servegate.gates.base import Case, Gate, Summary
from servegate.gates.offload.measurement import CHECKS, OffloadProof, judge_offload
from servegate.record.judgement import Judgement
from servegate.text import number

if TYPE_CHECKING:
    from servegate.serving.service import Service


class OffloadGate(Gate[OffloadProof]):
    """It has no key of its own: a cell's `offload` is part of its launch."""

    name = "offload"
    marker = "perf"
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
        from servegate.backends.metrics import tier_tokens
        from servegate.client.client import Client
        from servegate.diagnosis import log
        from servegate.gates.offload.proof import prove_offload

        # A fresh seed: a server that was attached to may have seen an earlier run's prompts.
        seed, forced = random.getrandbits(64), bool(service.forced_acceptance)
        proof = prove_offload(service, service.watch, seed, forced=forced)
        proof.tier_tokens = tier_tokens(
            self.cell,
            service.offload,
            pool=integer(service.settings.get("kv_pool_tokens")),
            vram_bytes=sum(gpu.vram_bytes for gpu in service.gpus),
            log=log.ends(self.context.folder / "server.log"),
            metrics=Client(service.endpoint).fetch("/metrics"),
        )
        return proof

    def judge(self, measured: OffloadProof, checks: Collection[str]) -> Judgement:
        return judge_offload(measured, checks)

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> list[str]:
        """The plan has shown the tier, with the launch."""
        return []
