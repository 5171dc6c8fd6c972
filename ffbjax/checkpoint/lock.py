"""Keeping a file to one run at a time."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def lock(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold a lock on a hidden file beside `path`. The system frees it if the process dies.

    Raises:
        ValueError: Another holds it, in this process or any other.
    """
    path = Path(path).resolve()
    hidden = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as stack:
        # A folder that cannot be written needs no lock, and some network file systems offer none.
        with contextlib.suppress(OSError):
            if not _acquire(stack.enter_context(hidden.open("ab")).fileno(), hidden):
                raise ValueError("another run is using it")
            stack.callback(_remove, hidden)
        yield


def _acquire(descriptor: int, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())  # its holder may just have removed it
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
