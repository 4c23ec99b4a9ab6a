"""Simulate missing permissions, which `chmod` cannot do if the tests run as root."""

import errno
import os
from contextlib import contextmanager

import pytest


@contextmanager
def deny_listing(name_suffix):
    """Make `os.listdir` fail for each directory whose path ends in `name_suffix`."""
    listdir = os.listdir

    def list_unless_denied(path):
        if str(path).endswith(name_suffix):
            raise PermissionError(errno.EACCES, "Permission denied")
        return listdir(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "listdir", list_unless_denied)
        yield
