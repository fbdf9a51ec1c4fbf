"""Lets the commands run a user's own tests beside the shipped ones, under the user's pytest settings."""

import json
import os
import runpy
from collections.abc import Generator, Sequence
from dataclasses import astuple, dataclass, field
from pathlib import Path
from types import ModuleType

import pytest

from servegate import bundled
from servegate.plugin.collection import case_of, is_shipped, own_case, param_of


class ShippedTests:
    """Adds them without their paths, which would move pytest's rootdir and could clash with a user's."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        collected = {item.path for item in items}
        taken = {item.nodeid.partition("::")[0] for item in items}
        shipped: list[pytest.Item] = []
        for file in sorted({file for each in bundled.TESTS for file in each.glob("test_*.py")} - collected):
            name = file.relative_to(bundled.ROOT).as_posix()
            nodeid = f"servegate/{name}" if name in taken else name
            collector = pytest.Module.from_parent(session, path=file, nodeid=nodeid)
            collector.obj = _load(file)
            shipped += session.genitems(collector)
        items[:0] = shipped
        return (yield)


def _load(file: Path) -> ModuleType:
    module = ModuleType(f"servegate._bundled.{file.stem}")
    vars(module).update(runpy.run_path(str(file), run_name=module.__name__))
    for name, test in vars(module).items():
        if name.startswith("test_"):
            # Whatever the user's `python_functions` says.
            test.__test__ = True
    return module


def narrow(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Applies `--cell-test`, and leaves to no cell's job the tests that take no cell."""
    asked = set(config.option.cell_test)
    split = (name.partition("::") for name in asked)
    own = {f"{os.path.relpath(file or '.')}::{test}" for file, _, test in split if test}
    names = {item: own_case(item).test for item in items if own and not is_shipped(item)}
    # A name whose parameters are not there, or differ from run to run, stands for its whole function.
    wider = [name.partition("[")[0] for name in own.difference(names.values())]
    starts = tuple(name + then for name in wider for then in ("[", "::"))

    def wanted(item: pytest.Item) -> bool:
        if (param := param_of(item)) is None:
            return not config.option.cell_alone
        if not asked or param.entry.unread:
            return True
        if name := names.get(item):
            return name in own or name.startswith(starts)
        return case_of(item).test in asked

    if left_out := [item for item in items if not wanted(item)]:
        items[:] = filter(wanted, items)
        config.hook.pytest_deselected(items=left_out)


@dataclass(eq=False)
class Listing:
    """Tells `plan` and `submit` which tests each cell has, and which cells a filter took tests from."""

    file: Path
    narrowed: set[str] = field(default_factory=set)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self.narrowed |= {param.entry.id for item in items if (param := param_of(item))}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        tests = [
            (param.entry.id, astuple(case_of(item)), None if is_shipped(item) else own_case(item).test)
            for item in session.items
            if (param := param_of(item))
        ]
        self.file.write_text(json.dumps({"tests": tests, "narrowed": list(self.narrowed)}), encoding="utf-8")
