"""What the checks of a node share."""

from dataclasses import dataclass

from servegate.record.verdict import FaultError, Verdict, fault_error


@dataclass(frozen=True)
class PreflightCheck:
    """The outcome of one check of the node. With `note`, it passed but the user should read `text`."""

    check: str
    ok: bool
    text: str
    advice: str = ""
    verdict: Verdict = Verdict.NODE
    """What a cell gets when the check fails."""
    note: bool = False

    def error(self) -> FaultError:
        return fault_error(self.verdict, self.text, advice=self.advice)


def gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


# Below these, the resource counts as exhausted whatever the cell is.
DISK_FLOOR = 512 * 2**20
