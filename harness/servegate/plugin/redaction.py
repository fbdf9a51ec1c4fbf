"""Keeps secrets out of pytest's own account of a test, which shows arguments, locals and output."""

import re
from collections.abc import Callable, Generator, Iterable

import pytest

from servegate.record.masking import COMMANDS, NAMES, Masker
from servegate.runner.recorder import Recorder
from servegate.secrets import redact
from servegate.text import shown

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]\d+)?")


class SecretRedactor:
    """`live` gives the recorder of the cell at work, which may know of a key that was made for it."""

    def __init__(self, secrets: Iterable[str], live: Callable[[], Recorder | None]) -> None:
        self._secrets = set(secrets)
        self._live = live
        self._masker = Masker(list(self._secrets))

    # Registered after `CellsPlugin`, so that this wraps its hook and sees the final report.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if recorder := self._live():
            self._secrets.update(recorder.secrets)
            self._masker = recorder.masker
        self._mask(report, _identifiers(recorder) if recorder else [])
        return report

    def _mask(self, report: pytest.TestReport, kept: list[str]) -> None:
        report.user_properties = [(name, self._property(name, it)) for name, it in report.user_properties]
        if isinstance(report.longrepr, tuple):
            path, line, reason = report.longrepr
            report.longrepr = (path, line, self._masked(reason, kept))
        elif report.longrepr is not None:
            crash = getattr(report.longrepr, "reprcrash", None)
            texts = [report.longreprtext, *([crash.message] if crash else [])]
            if (masked := [self._masked(text, kept) for text in texts]) != texts:
                report.longrepr = masked[0]
        report.sections = [(title, self._masked(text)) for title, text in report.sections]

    def _property(self, name: str, value: object) -> object:
        text = str(value)
        if name == "shutdown" or (_NUMBER.fullmatch(text) and text not in self._secrets):
            return value
        # A user's test may record a property under any name.
        masked = self._masker.command(text) if name in COMMANDS | NAMES else self._masked(text)
        return value if masked == text or name in ("verdict", "gate", "kind") else masked

    def _masked(self, text: str, kept: Iterable[str] = ()) -> str:
        """But for what is `kept`, which a reader needs whole."""
        whole = [each for each in kept if each and redact(each, self._secrets) != each]
        pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        parts = re.split(f"({pattern})", text) if whole else [text]
        return "".join(part if at % 2 else redact(part, self._secrets) for at, part in enumerate(parts))


def _identifiers(recorder: Recorder) -> list[str]:
    result = recorder.result
    return [result.cell, shown(recorder.folder), *(outcome.repro for outcome in result.outcomes)]
