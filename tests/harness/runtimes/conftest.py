import shutil
import tempfile
from pathlib import Path

import pytest

from support.runtimes import RuntimeProject


@pytest.fixture(scope="session")
def caches():
    """Projects on one runtime share a cache, so that enroot imports an image once."""
    with tempfile.TemporaryDirectory(prefix="servegate-") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def on(caches):
    """Makes a project on a runtime."""
    made = []

    def make(runtime, *, cache=None, **options):
        (cache := cache or caches / runtime).mkdir(exist_ok=True)
        cache.chmod(0o777)
        made.append(RuntimeProject(runtime, cache, **options))
        return made[-1]

    yield make
    for project in made:
        shutil.rmtree(project.root)
