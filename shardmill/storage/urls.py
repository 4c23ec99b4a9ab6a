"""The public form of a path or URL: one canonical string for each file, without passwords or query values."""

import hashlib
import os
import re

from shardmill.errors import UsageError

_URL = re.compile(r"[a-z][a-z0-9+.-]{0,30}://[^\s\"<>]*[^\s\"<>'.,;:)]", re.IGNORECASE)
# A password may hold a slash, as AWS secrets do. A number after the colon is a port, which no bucket has.
_USER_INFO = re.compile(
    r"(?:(?<=://)[^/:\[]*:(?!\d+(?:[/?#]|$))|(?:(?<=s3://|gs://|az://)|(?<=s3a://|gcs://))[^/:]*:)"
    r".*?@(?=[^/@]*(?:/|$))|(?:(?<=^https://)|(?<=^http://))[^/?#]*@",
    re.IGNORECASE,
)
_QUERY_START = re.compile(r"\?(?=[\w.%-]+=|#[0-9a-f]{12}$)")
_QUERY_DIGEST = re.compile(r"#[0-9a-f]{12}")
_PARAMETER_OR_FRAGMENT = re.compile(r";[\w.%-]+=[^/#]*|#.*")
_URL_WITHOUT_PROTOCOL = re.compile(r"^(?!/[^/]|[.~]|[^?#;]*://)(?:[^/:]+:[^@]*@|[^*]*[?#;][\w.%-]+=)")
_SIGNATURE_PARAMETERS = {
    ("x-amz-signature", "x-amz-credential"): r"x-amz-.*",
    ("x-goog-signature", "x-goog-credential"): r"x-goog-.*",
    ("signature", "awsaccesskeyid"): r"signature|awsaccesskeyid|expires|x-amz-.*",
    ("signature", "googleaccessid"): r"signature|googleaccessid|expires",
    ("signature", "key-pair-id"): r"signature|key-pair-id|expires|policy",
    ("sig", "sv"): r"sig|s[eiprstv]|sip|spr|srt|sdd|sk[a-z]{1,3}",
}
"""Maps the query parameters that identify a cloud's signing scheme to a pattern for all that it reserves."""

PRIVATE_URL_PATTERN = (
    rf"(?i){_USER_INFO.pattern}|{_URL_WITHOUT_PROTOCOL.pattern}|://.*\?[\w.%-]+="
    rf"|^https?://[^?]*(?:{_PARAMETER_OR_FRAGMENT.pattern}|\?(?!{_QUERY_DIGEST.pattern}$).)"
)
"""Matches every URL that `redact_url` would change."""


def get_protocol(url: str) -> str:
    """Return the protocol of a URL.

    Args:
        url: A URL or a local path.

    Returns:
        The protocol in lower case, or "file" for a path.
    """
    return url.partition("://")[0].lower() if "://" in url else "file"


def is_local(url: str) -> bool:
    """Test whether a URL refers to the local file system.

    Args:
        url: A URL or a local path.

    Returns:
        True for a path or a `file://` URL.
    """
    return get_protocol(url) == "file"


def is_http(url: str) -> bool:
    """Test whether a URL refers to a web server.

    Args:
        url: A URL or a local path.

    Returns:
        True for `http://` and `https://`.
    """
    return get_protocol(url) in ("http", "https")


def get_origin(url: str) -> str:
    """Return the part of a URL that identifies its store.

    Args:
        url: A URL or a local path.

    Returns:
        The protocol with the host or bucket, such as `s3://bucket`. It is empty for a local path.
    """
    if is_local(url):
        return ""
    path, _ = split_query(url)
    return "/".join(path.split("/")[:3])


def split_query(url: str) -> tuple[str, str]:
    """Split a URL at the `?` that starts its query.

    Args:
        url: A URL or a local path. Outside HTTP, a `?` that starts no `name=` is a wildcard in the path.

    Returns:
        The URL without its query, and the query, which may be empty.
    """
    if is_local(url):
        return url, ""
    path, *query = url.split("?", 1) if is_http(url) else _QUERY_START.split(url, 1)
    return path, "".join(query)


def join_url(directory: str, name: str) -> str:
    """Append a relative path to a URL.

    Args:
        directory: A URL or a local path.
        name: The relative path.

    Returns:
        The joined URL, with the query of `directory` at its end.
    """
    path, query = split_query(directory)
    joined = f"{path.rstrip('/')}/{name}"
    return f"{joined}?{query}" if query else joined


def normalize_url(url: str | os.PathLike[str]) -> str:
    """Return the public form of a URL or path.

    Args:
        url: A URL, with any credentials, or a local path.

    Returns:
        An absolute path for a local file, and otherwise the redacted URL without a trailing slash.

    Raises:
        UsageError: If `url` has a password or a query, but no protocol, and is not an existing path.
    """
    url = os.fspath(url)
    if _URL_WITHOUT_PROTOCOL.match(url) and not os.path.lexists(url):
        raise UsageError(
            f"{redact_url(url)} looks like a URL without its protocol. Add the protocol, such as https://. "
            "If it is a local path, prefix it with ./"
        )
    if is_local(url):
        return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))
    return redact_url(url).rstrip("/")


def redact_url(url: str) -> str:
    """Remove a URL's password, and replace its query with a digest: `https://host/a.tar?#1f2e…`.

    Any query parameter may be a secret, and any may be what distinguishes two files. The same holds for a
    fragment, and for a `;name=value` in the path. Only a cloud's complete signature is known to be
    independent of the file, so it is omitted from the digest.

    Args:
        url: A URL, with any credentials, or a local path.

    Returns:
        A string that is safe to store and log. Redacting it again does not change it.
    """
    if _URL_WITHOUT_PROTOCOL.match(url):
        return redact_url(f"http://{url.lstrip('/')}").removeprefix("http://")
    if is_local(url):
        return url
    path, query = split_query(_USER_INFO.sub("", url, 1))
    public_path = _PARAMETER_OR_FRAGMENT.sub("", path) if is_http(url) else path
    if _QUERY_DIGEST.fullmatch(query):
        return f"{public_path}?{query}"
    query = _remove_signature(query)
    if not query and public_path == path:
        return path
    digest = hashlib.sha256(f"{path}?{query}".encode()).hexdigest()[:12]
    return f"{public_path}?#{digest}"


def redact_text(text: str) -> str:
    """Redact every URL in a text.

    Args:
        text: A message, such as that of a library's exception.

    Returns:
        The text with `redact_url` applied to each URL.
    """
    return _URL.sub(lambda match: redact_url(match[0]), text)


def _remove_signature(query: str) -> str:
    """Return `query` without empty parameters, and without those of a cloud's signature."""
    if not query:
        return query
    parameters = [parameter for parameter in query.split("&") if parameter]
    names = [parameter.partition("=")[0].lower() for parameter in parameters]
    for identifying_names, reserved_pattern in _SIGNATURE_PARAMETERS.items():
        if set(identifying_names).issubset(names):
            return "&".join(
                parameter
                for name, parameter in zip(names, parameters, strict=True)
                if not re.fullmatch(reserved_pattern, name)
            )
    return "&".join(parameters)
