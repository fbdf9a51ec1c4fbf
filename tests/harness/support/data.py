"""The outside data that tests read in place."""

from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[3]
SHARED = CHECKOUT.parent / "shared"


def shared_data(*parts):
    """A path under ../shared/data. Skips the calling test where it is missing."""
    path = SHARED.joinpath("data", *parts)
    if not path.exists():
        pytest.skip(f"needs the outside data ../shared/data/{'/'.join(parts)}")
    return path
