"""The Hugging Face Hub. A file is identified by the user's URL, but read at the commit that was listed."""

import re
from dataclasses import replace
from functools import partial
from typing import Any, override

from shardmill.errors import needs_extra
from shardmill.storage.backends.remote import RemoteBackend
from shardmill.storage.file import File, StorageOptions

with needs_extra("hub"):
    from huggingface_hub import HfFileSystem

_COMMIT_HASH = re.compile("[0-9a-f]{40}")


class HubBackend(RemoteBackend):
    """Repositories on the Hub, through `HfFileSystem`.

    Args:
        options: The user's storage options.
        client_options: The options to pass to `HfFileSystem`.
    """

    def __init__(self, options: StorageOptions | None, client_options: dict[str, Any]) -> None:
        super().__init__(options, partial(HfFileSystem, **client_options, skip_instance_cache=True))

    @override
    def stat(self, access_url: str) -> File:
        """Fetch the metadata at the revision's current commit."""
        pinned_url = self._pin_revision(access_url)
        with self._use_filesystem(pinned_url) as (filesystem, path):
            # A commit is immutable, so the client's cached listing of it is never stale.
            file = self._make_file(pinned_url, filesystem.info(path))
        return _with_unpinned_url(file, access_url)

    @override
    def list(self, directory: str, prefix: str, page_token: str | None) -> tuple[list[File], None]:
        """List a directory at the revision's current commit."""
        pinned_files, _ = super().list(self._pin_revision(directory), prefix, page_token)
        files = []
        for file in pinned_files:
            name = file.url.rpartition("/")[2]
            files.append(_with_unpinned_url(file, f"{directory.rstrip('/')}/{name}"))
        return files, None

    @override
    def read(self, access_url: str, start: int = 0, stop: int | None = None) -> bytes:
        """Request exactly the range. The client's default cache would extend it by 5 MiB."""
        with self._use_filesystem(access_url) as (filesystem, path):
            return bytes(filesystem.cat_file(path, start=start or None, end=stop, cache_type="none"))

    def _pin_revision(self, access_url: str) -> str:
        """Return the URL with its branch or tag replaced by the commit hash."""
        with self._use_filesystem(access_url) as (filesystem, path):
            resolved = filesystem.resolve_path(path)
            if _COMMIT_HASH.fullmatch(resolved.revision):
                return access_url
            repository = filesystem._api.repo_info(
                resolved.repo_id, revision=resolved.revision, repo_type=resolved.repo_type
            )
        type_prefix = "" if resolved.repo_type == "model" else f"{resolved.repo_type}s/"
        return f"hf://{type_prefix}{resolved.repo_id}@{repository.sha}/{resolved.path_in_repo}"


def _with_unpinned_url(file: File, url: str) -> File:
    """Identify `file` by `url`. Only a regular file keeps its pinned access URL."""
    access_url = url if file.is_directory else file.access_url
    return replace(file, url=url.rstrip("/"), access_url=access_url)
