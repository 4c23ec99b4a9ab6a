"""Anonymous in-memory files, which have a descriptor and no path."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)  # Portable Python builds (conda, uv) lack `os.memfd_create`.
_MFD_CLOEXEC = 1


def create_memory_file(name: str) -> int:
    """Create an empty `memfd` that is closed on `exec`.

    Args:
        name: The label that `/proc/PID/fd` shows. It need not be unique.

    Returns:
        The file descriptor, which the caller must close.

    Raises:
        OSError: If the system call fails, such as at the limit of open files.
    """
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, f"memfd_create failed: {os.strerror(error_number)}")
    return descriptor
