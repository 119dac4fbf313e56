"""Process-wide set-up of the `proftail` program: memory, import order and signals."""

import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import NoReturn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def limit_resource_use() -> None:
    """Configure BLAS, Arrow and malloc for low CPU and memory use. Call it before NumPy is imported."""
    # NumPy's BLAS starts one busy-waiting thread per core on import, and proftail does not use it.
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own pool retains freed memory.
    # Decoding allocates and frees megabytes in every step. By default glibc returns them to the kernel each time,
    # and gives every thread its own arena.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, variable, value in (
            (_M_MMAP_THRESHOLD, "MALLOC_MMAP_THRESHOLD_", 32 << 20),
            (_M_TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_", 64 << 20),
            (_M_ARENA_MAX, "MALLOC_ARENA_MAX", 1),
        ):
            mallopt(parameter, value)
            os.environ[variable] = str(value)  # For the worker processes of `report`.


def demote_python_path() -> None:
    """Move the entries of PYTHONPATH to the end of `sys.path`, except one that contains proftail.

    CANN's environment sets PYTHONPATH, often to a directory with NumPy 1. A job that proftail starts still inherits it.
    """
    for entry in filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)):
        directory = os.path.abspath(entry)
        if directory in sys.path and not os.path.isdir(os.path.join(directory, "proftail")):
            sys.path.remove(directory)
            sys.path.append(directory)


def import_and_freeze(module_names: Iterable[str]) -> None:
    """Import `module_names`, and exclude all existing objects from later garbage collections."""
    gc.disable()
    for name in module_names:
        import_module(name)
    gc.freeze()
    gc.enable()


def exit_on_signals(*signals: signal.Signals) -> None:
    """Make `signals` raise `SystemExit`, so that temporary files are removed. An ignored signal stays ignored."""

    def exit_once(signal_number: int, frame: object) -> NoReturn:
        """Ignore further signals, and exit with status 128 plus `signal_number`."""
        for handled_signal in signals:  # A closing terminal sends SIGHUP twice, which would interrupt the cleanup.
            signal.signal(handled_signal, signal.SIG_IGN)
        sys.exit(128 + signal_number)

    for signal_number in signals:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, exit_once)
