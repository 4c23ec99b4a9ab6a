"""Non-blocking `flock` operations. A lock is released when the process that holds it exits."""

import fcntl
import os
from contextlib import suppress


def try_lock(descriptor: int) -> bool:
    """Take an exclusive lock without blocking.

    Args:
        descriptor: An open file descriptor.

    Returns:
        False if the file is already locked.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def delete_if_unlocked(path: str | os.PathLike[str]) -> bool:
    """Delete a file unless it is locked.

    Args:
        path: The file, which may be missing.

    Returns:
        Whether the file is now absent.
    """
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        if not try_lock(file.fileno()):
            return False
        os.unlink(path)
    return True
