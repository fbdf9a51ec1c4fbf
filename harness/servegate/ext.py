"""The names that a package needs to add a gate, a backend or a runtime. docs/extending.md shows how.

They are provisional: unlike `servegate.__all__`, a later release may change them.
"""

from servegate.backends.base import Backend, Requested
from servegate.backends.engine import Engine, ManagedFlag, managed_host, managed_model, managed_port
from servegate.backends.launch import Command, Launch, Placement, ProcessSpec
from servegate.catalog.cell import Cell
from servegate.catalog.spec import Spec
from servegate.client.endpoint import Dialect
from servegate.client.reply import Reply, RequestError
from servegate.context import Context
from servegate.gates.base import Case, Gate, Lead, Runs, Service, Standing, Summary
from servegate.gates.baseline import BaselineEntry, differences
from servegate.gates.judgement import JudgementBuilder
from servegate.record.activity import Counters
from servegate.record.judgement import Check, Judgement
from servegate.record.result import Measurement
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import Exit, Found, Instance, LaunchConfig, Runtime, Tag

__all__ = [
    "Backend", "BaselineEntry", "Case", "Cell", "Check", "Command", "Context", "Counters", "Dialect",
    "Engine", "Exit", "FaultError", "Found", "Gate", "Instance", "Judgement", "JudgementBuilder", "Launch",
    "LaunchConfig", "Lead", "ManagedFlag", "Measurement", "Placement", "ProcessSpec", "Reply", "RequestError",
    "Requested", "Runs", "Runtime", "Service", "Spec", "Standing", "Summary", "Tag", "Verdict", "differences",
    "fault_error", "managed_host", "managed_model", "managed_port",
]  # fmt: skip
