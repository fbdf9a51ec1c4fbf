import subprocess
import sys

HEAVY = {
    "aiohttp",
    "datasets",
    "docker",
    "huggingface_hub",
    "lm_eval",
    "numpy",
    "pyarrow",
    "requests",
    "scipy",
}


def test_loading_every_gate_imports_no_heavy_library():
    code = "import sys; from servegate import registry; registry.gates(); print(*sys.modules)"
    assert not HEAVY & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
