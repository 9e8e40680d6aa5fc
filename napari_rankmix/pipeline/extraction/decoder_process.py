"""A `Decoder` in a child process, since decoder threads cannot feed a GPU while they share the GIL.

The child runs this module, not `multiprocessing`, which would import the caller's script again and so require a
`__main__` guard. Pixels travel through a pipe straight into the caller's buffer: unlike shared memory, that works with
a container's small /dev/shm and leaves nothing behind after a kill. The child exits when its input closes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from napari_rankmix.domain.errors import Cancelled, SlideError, format_error
from napari_rankmix.domain.geometry import Pixels
from napari_rankmix.domain.recipes import FeatureRecipe
from napari_rankmix.pipeline.extraction.decoding import BatchTask, Decoder
from napari_rankmix.pipeline.extraction.tile_source import SlideLayout, SlideRequest
from napari_rankmix.slides.pyramid import trim_chunk_cache

CHUNK_PX = 256
"""Smaller than the viewer's, since the chunks on a batch's border are also decoded by another process."""
CACHE_BYTES = 32 << 20
PIPE_BYTES = 1 << 20
CREATION_FLAGS = subprocess.CREATE_NO_WINDOW if sys.platform == "win32" else 0


class DecoderProcess:
    """One child process, which is restarted after a crash. One thread uses it at a time; any thread may `kill` it."""

    def __init__(self, recipe: FeatureRecipe) -> None:
        self._recipe = recipe
        self._lock = threading.Lock()
        self._is_killed = False
        self._start_child()

    def compute_layout(self, request: SlideRequest) -> SlideLayout:
        """See `Decoder.compute_layout`."""
        with self._translate_crash(request):
            return self._call_child(request)

    def decode_batch(self, task: BatchTask, buffer: Pixels) -> np.ndarray:
        """Decode the intact tiles into the start of the contiguous `buffer`, and return their rows."""
        with self._translate_crash(task.request):
            rows = self._call_child(task)
            target = buffer[: len(rows)].reshape(-1)
            if self._output.readinto(target.data) != target.nbytes:
                raise EOFError
        return rows

    def kill(self) -> None:
        """Kill the child, so that a call in progress raises `Cancelled`."""
        with self._lock:
            self._is_killed = True
            self._child.kill()

    def close(self) -> None:
        """Kill the child and release its pipes. No call may be in progress."""
        self._child.kill()
        self._child.wait()
        self._output.close()
        with suppress(OSError):  # Closing flushes any part of a request that the child never read.
            self._input.close()

    def _start_child(self) -> None:
        # The caller may have extended `sys.path`. Its empty entry, the working directory, is left out.
        import_path = os.pathsep.join(str(entry) for entry in sys.path if entry)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": import_path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            creationflags=CREATION_FLAGS,
        )
        self._input, self._output = cast("IO[bytes]", self._child.stdin), cast("BufferedReader", self._child.stdout)
        pickle.dump(self._recipe, self._input)

    def _call_child(self, message: SlideRequest | BatchTask) -> Any:
        try:
            pickle.dump(message, self._input)
            self._input.flush()
        except OSError as error:
            raise EOFError from error
        reply = pickle.load(self._output)
        if isinstance(reply, Exception):
            raise reply
        return reply

    @contextmanager
    def _translate_crash(self, request: SlideRequest) -> Iterator[None]:
        try:
            yield
        except (EOFError, pickle.UnpicklingError) as error:
            with self._lock:
                if self._is_killed:
                    raise Cancelled from None
                self.close()
                exit_code = self._child.returncode
                self._start_child()
            raise SlideError(
                f"The decoder process ended with exit code {exit_code} while reading {request.path.name}. "
                "Check the free memory and try again, or export the slide again."
            ) from error


def serve_requests() -> None:
    """Read pickled requests from standard input and write replies to standard output, until the input closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl+C, and then kills this process.
    output = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), 1)  # Anything that a library prints would corrupt the replies.
    if sys.platform == "linux":
        import fcntl

        # The parent takes the GIL once per read. A user's quota of pipe memory may not permit the larger size.
        with suppress(PermissionError):
            fcntl.fcntl(output, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(EOFError, BrokenPipeError), output:
        decoder = Decoder(pickle.load(sys.stdin.buffer), CHUNK_PX)
        while True:
            reply, pixels = _handle_request(decoder, pickle.load(sys.stdin.buffer))
            pickle.dump(reply, output)
            output.write(pixels)
            output.flush()
            trim_chunk_cache(CACHE_BYTES)


def _handle_request(decoder: Decoder, message: SlideRequest | BatchTask) -> tuple[object, bytes | memoryview]:
    try:
        if isinstance(message, SlideRequest):
            return decoder.compute_layout(message), b""
        rows, pixels = decoder.decode_batch(message)
        return rows, pixels.reshape(-1).data
    except (SlideError, OSError, MemoryError) as error:
        return error, b""
    except Exception as error:  # A library's own exception may not survive pickling.
        failure = RuntimeError(format_error(error))
        failure.add_note(traceback.format_exc())
        return failure, b""


if __name__ == "__main__":
    serve_requests()
