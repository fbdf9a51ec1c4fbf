from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.images import engine_image
from support.real_engines import real_project


@pytest.fixture(scope="session", autouse=True)
def images_in_advance(request):
    """A build leaves a core idle, so the first tests run beside it. A test that needs the image waits."""
    selected = [item.nodeid for item in request.session.items if item.path.parent == Path(__file__).parent]
    with ThreadPoolExecutor(1) as pool:
        for engine in ("vllm", "sglang"):
            if any(engine in test for test in selected):
                # If it fails, that test builds again and reports why.
                pool.submit(engine_image, engine)
        yield


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return real_project(tmp_path_factory.mktemp("real"))
