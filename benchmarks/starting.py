"""napari's startup time with the plugin installed and hidden, in alternation. Usage: starting.py"""

import statistics
import subprocess
import sys
import time

ROUND_COUNT = 9
STARTUP_SCRIPT = """
import sys
from importlib import metadata
is_hidden, list_distributions = sys.argv[1] == "hidden", metadata.distributions
metadata.distributions = lambda **options: (
    package for package in list_distributions(**options) if not (is_hidden and package.name == "napari-rankmix")
)
import napari, npe2
viewer = napari.Viewer()
assert ("napari-rankmix" in npe2.PluginManager.instance()) != is_hidden
print(flush=True)
viewer.close()
"""


def time_startup(plugin_state):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", STARTUP_SCRIPT, plugin_state], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        return time.perf_counter() - start


rounds = [
    {plugin_state: time_startup(plugin_state) for plugin_state in ("installed", "hidden")} for _ in range(ROUND_COUNT)
]
for plugin_state in rounds[0]:
    times = [seconds_by_state[plugin_state] for seconds_by_state in rounds]
    print(f"{plugin_state}: median {statistics.median(times):.2f} s, from {min(times):.2f} to {max(times):.2f}")
