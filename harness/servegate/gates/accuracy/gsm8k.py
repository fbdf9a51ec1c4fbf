"""The official gsm8k files: what they hold, and how to get them from the hub."""

import io
import time
from typing import TYPE_CHECKING

from servegate.assets.outage import is_outage_status
from servegate.gates.accuracy.rows import FIELDS, Question

if TYPE_CHECKING:
    import requests

NAME = "gsm8k"
INFERENCEX = "gsm8k_inferencex"
TASKS = (NAME, INFERENCEX)
"""Those whose data servegate fetches and checks itself."""
REPO = "openai/gsm8k"
REVISION = "740312add88f781978c0658806c59bc2815b9866"
HASHES = {
    "test": "524c11ab4ee19ae27e71a10fff523a583dbba0a714e6be0ff2518668c0071daa",
    "train": "fced0849c018610984e1493088b43d38ac54c27c1cf387658e947cc40c54248b",
}
"""`content_hash` of the files in openai/grade-school-math."""

_SILENCE = 10
_PAUSES = (0.5, 1, 2)
_LONGEST_PAUSE = 60


class HubError(Exception):
    def __init__(self, reason: str, *, outage: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.outage = outage
        self.retry_after = retry_after


def download(split: str) -> list[Question]:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise HubError("HF_HUB_OFFLINE is set", outage=True)
    for pause in _PAUSES:
        try:
            return _download(split)
        except HubError as error:
            if not error.outage:
                raise
            time.sleep(max(pause, min(error.retry_after, _LONGEST_PAUSE)))
    return _download(split)


def _download(split: str) -> list[Question]:
    import requests

    try:
        response = _get(f"main/{split}-00000-of-00001.parquet")
    except requests.RequestException as error:
        raise HubError(f"the hub cannot be reached ({type(error).__name__})", outage=True) from None
    if (status := response.status_code) != 200:
        asked = response.headers.get("Retry-After", "")
        seconds = float(asked) if asked.isdecimal() else 0
        raise HubError(
            f"the hub answered HTTP {status}", outage=is_outage_status(status), retry_after=seconds
        )

    import pyarrow.parquet

    try:
        rows: list[Question] = pyarrow.parquet.read_table(
            io.BytesIO(response.content), columns=list(FIELDS)
        ).to_pylist()
    except (pyarrow.ArrowException, OSError):
        raise HubError(f"the hub's {split} file is damaged") from None
    return rows


def _get(file: str) -> "requests.Response":
    # hf_hub_download lets HF_HUB_ETAG_TIMEOUT, which sites set high for weights, override its own limit.
    import requests
    from huggingface_hub import constants, get_token

    token = get_token()
    return requests.get(
        f"{constants.ENDPOINT}/datasets/{REPO}/resolve/{REVISION}/{file}",
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=_SILENCE,
    )
