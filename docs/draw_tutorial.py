"""Run the tutorial's code, and save the figures that the page shows."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
from output import save

DOCS = Path(__file__).parent
exec("".join(re.findall(r"```python\n(.*?)```", (DOCS / "tutorial.md").read_text(), re.DOTALL)), {})
for number in plt.get_fignums():
    save(plt.figure(number), DOCS / "figures", f"tutorial_{number}")
