"""The size of randomised sweeps: small by default, and large under `make test-full`."""

import os

IS_FULL = os.environ.get("SHARDMILL_TEST_FULL") == "1"


def get_repeat_count(default, full):
    """Return the number of cases for a sweep. `SHARDMILL_REPEAT_COUNT` overrides both sizes."""
    return int(os.environ.get("SHARDMILL_REPEAT_COUNT", full if IS_FULL else default))
