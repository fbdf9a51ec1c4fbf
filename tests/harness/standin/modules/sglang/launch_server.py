"""`python3 -m sglang.launch_server`, on the stand-in."""

import runpy
import sys
from pathlib import Path

sys.argv[1:1] = ["sglang", "serve"]
runpy.run_path(str(Path(__file__).resolve().parents[2] / "__main__.py"), run_name="__main__")
