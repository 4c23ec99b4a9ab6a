"""The version of the running package. setuptools-scm derives it from git when the package is built."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent


def get_version() -> str:
    """Determine the version of the running code.

    The metadata of an editable installation names the commit at which it was installed, so git is queried.

    Returns:
        The installed version or, for a source tree, its current commit: `0.2.0+editable.g1a2b3c4`.
    """
    version = importlib.metadata.version("shardmill")
    if not (_PACKAGE_DIRECTORY / "tasks").is_symlink():  # A build replaces the links with directories.
        return version
    release = re.split(r"\.dev|\+", version)[0]
    command = ["git", "--git-dir=.git", "describe", "--always", "--exclude=*", "--dirty=.dirty"]
    try:
        commit = subprocess.check_output(
            command, cwd=_PACKAGE_DIRECTORY.parent, stderr=subprocess.DEVNULL, text=True
        )
    except OSError, subprocess.CalledProcessError:
        return f"{release}+editable"
    return f"{release}+editable.g{commit.strip()}"


VERSION = get_version()
