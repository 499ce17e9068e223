"""How the time and the memory of recording and verifying grow with the number of cases.

python benchmarks/many_cases.py [COUNT ...]
"""

import sys
import tempfile
from pathlib import Path

from timing import cost_of

GM = (sys.executable, "-m", "gm")
CASE = """
@gm.case
def case_{0}():
    return gm.seeded(torch.nn.Linear(8, 8)), gm.randn(8, 8)
"""

for count in map(int, sys.argv[1:] or (200, 2_000)):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        cost_of("git", "init", folder=folder)
        cost_of(*GM, "init", folder=folder)
        cases = "".join(map(CASE.format, range(count)))
        (folder / "goldens/example.py").write_text(f"import torch\nimport gm\n{cases}")
        for command in ("regenerate", "verify"):
            cost = cost_of(*GM, command, folder=folder)
            print(f"{count} cases, {command}: {cost.wall:.1f} s, {cost.peak / 1e6:,.0f} MB", flush=True)
