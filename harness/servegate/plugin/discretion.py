"""Keeps secrets out of pytest's own account of a test, which shows arguments, locals and output."""

from collections.abc import Generator

import pytest

from servegate.lifecycle.secrets import redact


class Discretion:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = secrets

    # Registered after `Cells`, so that this wraps its hook and sees the final report.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if isinstance(report.longrepr, tuple):
            path, line, reason = report.longrepr
            report.longrepr = (path, line, self._masked(reason))
        elif report.longrepr is not None:
            crash = getattr(report.longrepr, "reprcrash", None)
            text = report.longreprtext
            if self._tells(text) or (crash and self._tells(crash.message)):
                report.longrepr = self._masked(text)
        report.sections = [(title, self._masked(text)) for title, text in report.sections]
        report.user_properties = [
            (name, self._masked(str(value)) if self._tells(str(value)) else value)
            for name, value in report.user_properties
        ]
        return report

    def _tells(self, text: str) -> bool:
        return self._masked(text) != text

    def _masked(self, text: str) -> str:
        return redact(text, self._secrets)
