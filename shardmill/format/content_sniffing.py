"""Recognize the content that a failed download or export leaves under a shard's name."""

import re

from shardmill.errors import BadShardError

SNIFF_BYTES = 512
"""The length of the prefix that is examined."""

_CAUSES_BY_SIGNATURE = {
    rb"\Z": "it is empty (zero bytes). Download or write it again.",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|html|head|body)": (
        "it is an HTML page, probably an error or a login page. Download it again."
    ),
    rb"\s*<(\?xml|Error>)": "it is an XML document, probably a server's error. Download it again.",
    rb"PK\x03\x04": "it is a zip archive. Unpack it first.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "it is compressed once more than its format allows. Unpack it.",
    # Binary Thrift follows the magic number. Text follows if it begins a column name.
    rb"PAR1(?![\t\r\n -~])": "it is a Parquet file. Give it a name that ends in .parquet.",
}


def diagnose_content(prefix: bytes) -> str | None:
    """Match a file against the signatures of common wrong content.

    Args:
        prefix: The file's first `SNIFF_BYTES`.

    Returns:
        The cause and the fix, or None if no signature matches.
    """
    for signature, cause in _CAUSES_BY_SIGNATURE.items():
        if re.match(signature, prefix):
            return cause
    return None


def create_wrong_format_error(expected_format: str, prefix: bytes) -> BadShardError:
    """Describe a file whose content does not match its name.

    Args:
        expected_format: What the name implies, such as "a tar archive".
        prefix: The file's first `SNIFF_BYTES`.

    Returns:
        An error that identifies the content, or else quotes its first bytes.
    """
    default_cause = (
        f"it is not {expected_format}: it begins with {prefix[:16]!r}. Check the file and its name."
    )
    return BadShardError(diagnose_content(prefix) or default_cause)
