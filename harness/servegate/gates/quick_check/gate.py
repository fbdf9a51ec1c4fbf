"""A model boots and answers: asked as each server starts, where the cell has `quick_check`."""

from collections.abc import Collection, Sequence

from servegate.catalog.cell import Cell
from servegate.gates.base import Case, Gate, Service
from servegate.record.judgement import Judgement
from servegate.record.result import Measurement
from servegate.record.verdict import Verdict, fault_error
from servegate.registry import backend_for


class QuickCheckGate(Gate[Measurement]):
    """It stores no measurement: a server that fails it raises."""

    name = "quick_check"
    marker = "accuracy"
    settings_type = bool
    checks = ("answers",)
    fixture = "quick_check_outcome"
    test = "tests/accuracy/test_quick_check.py::test_quick_check"
    order = 0
    at_start = True

    def measure(self, service: Service) -> Measurement:
        """The first wrong answer raises, so that nothing longer is run."""
        from servegate.gates.quick_check.questions import quick_check

        if service.forced_acceptance:
            raise fault_error(Verdict.SKIPPED, "under a forced acceptance length no answer can be checked")
        for note in quick_check(service.endpoint, backend_for(self.cell).requested(self.cell), service.watch):
            self.context.note(note)
        return Measurement()

    def judge(self, measured: Measurement, checks: Collection[str]) -> Judgement:
        return Judgement(verdict=Verdict.PASSED, gate="threshold", reason="the server started and answered")

    @classmethod
    def describe(cls, cell: Cell, cases: Sequence[Case]) -> list[str]:
        return ["check    quick_check: a few short requests"]
