"""A gcsfs file system whose access errors are recognized as permanent, and so are not retried."""

from typing import Any

from shardmill.errors import needs_extra

with needs_extra("gcs"):
    from gcsfs.core import GCSFileSystem  # The package's default class also calls a gRPC service.


class GcsFileSystem(GCSFileSystem):  # type: ignore[misc]
    """Raises `PermissionError` for status 403, where gcsfs raises a plain `OSError`."""

    async def _request(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return await super()._request(*args, **kwargs)
        except OSError as error:
            if str(error).startswith("Forbidden"):  # gcsfs keeps no other trace of the status.
                raise PermissionError(str(error)) from None
            raise
