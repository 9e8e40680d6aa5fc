"""Time and peak memory of one command, in a subprocess."""

import json
import subprocess
import sys
import time

from cachetools import cached

COMMAND = "from napari_rankmix.cli.app import main; main()"
SAMPLE_SECONDS = 12
MONITOR_SCRIPT = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
process = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True)
seconds = time.perf_counter() - start
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, process.stdout]))
"""


def time_command(*arguments, repeats=1):
    """Print the median time of `rankmix *arguments`, and its peak memory. The title omits non-string arguments."""
    seconds, peak_kb, _ = sorted(_run_monitored("-c", COMMAND, *arguments) for _ in range(repeats))[repeats // 2]
    title = " ".join(word for word in arguments if isinstance(word, str))
    print(f"{title}: {seconds:.2f} s, {peak_kb / 1e6:.2f} GB", flush=True)


def estimate_api_call(function_name, *arguments, activity_prefix="", min_fraction=0, **options):
    """Print the duration of an `api` call, extrapolated from its rate of progress over `SAMPLE_SECONDS`.

    Only activities that start with `activity_prefix` count, and sampling lasts until at least `min_fraction`.
    """
    seconds, peak_kb, remaining_seconds = _run_monitored(
        __file__, json.dumps([function_name, arguments, options, activity_prefix, min_fraction], default=str)
    )
    title = " ".join(
        [function_name, *(word for word in (*arguments, activity_prefix) if isinstance(word, str) and word)]
    )
    total_seconds = seconds + float(remaining_seconds or 0)
    print(f"{title}: {'about ' * bool(remaining_seconds)}{total_seconds:.0f} s, {peak_kb / 1e6:.2f} GB", flush=True)


def _run_monitored(*arguments):
    # A child's peak RSS includes its parent's at the fork, so a small intermediate process starts it.
    return json.loads(
        subprocess.check_output([sys.executable, "-c", MONITOR_SCRIPT, sys.executable, *map(str, arguments)])
    )


def _sample_progress(function_name, arguments, options, activity_prefix, min_fraction):
    from napari_rankmix import api

    start_time = start_fraction = None

    if activity_prefix == "Pretraining":  # Tissue detection is timed separately, and all slides are one file.
        from napari_rankmix.pipeline.extraction.tile_source import TileSource

        TileSource.tiles = property(cached({}, key=lambda _: None)(TileSource.tiles.func))

    def report_progress(activity, fraction):
        nonlocal start_time, start_fraction
        if not activity.startswith(activity_prefix) or fraction <= 0:
            return
        if start_time is None:
            start_time, start_fraction = time.perf_counter(), fraction
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds > SAMPLE_SECONDS and fraction > max(start_fraction, min_fraction):
            print(elapsed_seconds * (1 - fraction) / (fraction - start_fraction))
            raise api.Cancelled

    try:
        getattr(api, function_name)(*arguments, **options, progress=report_progress)
    except api.Cancelled:
        return


if __name__ == "__main__":
    _sample_progress(*json.loads(sys.argv[1]))
