"""Feature import time, compared with only reading the files. Usage: importing.py DIRECTORY [--by-row]"""

import os
import sys
import time
from pathlib import Path

import h5py
from synthetic_projects import write_inputs
from timing import time_command

from napari_rankmix import api


def evict_feature_files():
    """Evict the feature files from the page cache, which is too small for those of a real cohort."""
    os.sync()
    for path in directory.glob("features/*.h5"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


directory = Path(sys.argv[1])
write_inputs(directory, [10_000] * 300, 1024, by_row="--by-row" in sys.argv)
api.init(directory / "project", directory / "labels.csv")
evict_feature_files()
start = time.perf_counter()
for path in directory.glob("features/*.h5"):
    with h5py.File(path) as file:
        file["features"][()], file["coords"][()]
print(f"reading the feature files with h5py: {time.perf_counter() - start:.2f} s")
evict_feature_files()
time_command("import", "features", directory / "project", directory / "features")
