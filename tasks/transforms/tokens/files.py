"""Read a tokenizer's files, from a local directory or from the Hugging Face Hub."""

from collections.abc import Mapping
from pathlib import Path

from shardmill.errors import UsageError, needs_extra
from shardmill.storage.urls import redact_text

DEFINITION_FILE = "tokenizer.json"

Downloads = Mapping[tuple[str, str], Path | None]
"""By repository and file name, a file's path in the Hub's cache, or None if the repository lacks the file."""

_downloads: dict[tuple[str, str], Path | None] = {}


def read_definition(tokenizer: str) -> bytes:
    """Read a tokenizer.json.

    Args:
        tokenizer: The path of the file or of its directory, or a repository on the Hub.

    Returns:
        The file's content.

    Raises:
        UsageError: If it cannot be read or downloaded.
    """
    path = _resolve_local_path(tokenizer) or _download_file(tokenizer, DEFINITION_FILE)
    assert path is not None
    return read_file(path / DEFINITION_FILE if path.is_dir() else path)


def read_sibling_file(tokenizer: str, name: str) -> bytes | None:
    """Read another file of a tokenizer's directory or repository.

    Args:
        tokenizer: As for `read_definition`.
        name: The file's relative path.

    Returns:
        Its content, or None if it does not exist.

    Raises:
        UsageError: If it exists, but cannot be read or downloaded.
    """
    local_path = _resolve_local_path(tokenizer)
    if local_path is None:
        path = _download_file(tokenizer, name)
    else:
        directory = local_path if local_path.is_dir() else local_path.parent
        path = directory / name
    return read_file(path) if path and path.is_file() else None


def read_file(path: Path) -> bytes:
    """Read a local file that belongs to a tokenizer.

    Args:
        path: The file.

    Returns:
        Its content.

    Raises:
        UsageError: If it cannot be read.
    """
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the tokenizer {path}: {error.strerror}.") from None


def get_downloads() -> Downloads:
    """Export this process's downloads, for `register_downloads`.

    Returns:
        Every file that it has requested from the Hub.
    """
    return dict(_downloads)


def register_downloads(downloads: Downloads) -> None:
    """Reuse another process's downloads, so that a worker with the same disk need not contact the Hub.

    Args:
        downloads: That process's `get_downloads()`. Paths that do not exist here are ignored.
    """
    _downloads.update({key: path for key, path in downloads.items() if path is None or path.is_file()})


def _resolve_local_path(tokenizer: str) -> Path | None:
    path = Path(tokenizer).expanduser()
    is_path = path.exists() or tokenizer.endswith(".json") or tokenizer.startswith(("/", ".", "~"))
    return path if is_path else None


def _download_file(repository: str, name: str) -> Path | None:
    if (repository, name) not in _downloads:
        with needs_extra("tokenizers"):
            from huggingface_hub import constants, hf_hub_download
            from huggingface_hub.errors import EntryNotFoundError
        # A mirror's configuration may set a timeout so large that it overflows in the HTTP client.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
        try:
            _downloads[repository, name] = Path(hf_hub_download(repository, name))
        except Exception as error:  # The client's errors share no base class.
            if name == DEFINITION_FILE or not isinstance(error, EntryNotFoundError):
                cause = redact_text(str(error)).strip().splitlines()[0]
                raise UsageError(
                    f'The tokenizer "{repository}" is not a local path, and its {name} cannot be downloaded '
                    f"from the Hugging Face Hub: {cause}"
                ) from None
            _downloads[repository, name] = None
    return _downloads[repository, name]
