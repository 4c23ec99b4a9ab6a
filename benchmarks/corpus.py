"""Real text for timing tokenisers, from Debian 12's packages.

Fast engines cache the words that they have seen, so repeated text overstates their speed. No paragraph occurs
twice. The documents are shuffled, so that every shard has the same mix. Nothing is installed.
"""

import gzip
import json
import random
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import xxhash
import zstandard

from shardmill.offsets import group_by_size

PACKAGES = {
    "dict-gcide": r"\.dict\.dz$",
    "dict-wn": r"\.dict\.dz$",
    "dict-foldoc": r"\.dict\.dz$",
    "dict-freedict-deu-eng": r"\.dict\.dz$",
    "linux-doc-6.1": r"/Documentation/.*\.(rst|txt|yaml)\.gz$",
    "python3.11-doc": r"\.rst\.txt$",
    "postgresql-doc-15": r"\.html$",
    "perl-doc": r"\.pod$",
    "manpages-de": r"/man/.*\.gz$",
    "manpages-fr": r"/man/.*\.gz$",
    "manpages-ja": r"/man/.*\.gz$",
    "manpages-ru": r"/man/.*\.gz$",
    "golang-1.19-src": r"\.go$",
    "rust-src": r"\.(rs|md)$",
}
"""Each package, and the files to take from it."""

SHARDS = 16
DOCUMENT_CHARACTERS = 4000


def iter_package_texts(package: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["apt-get", "download", "-qq", package], cwd=directory, check=True)
        unpack = ["dpkg-deb", "--fsys-tarfile", *Path(directory).glob("*.deb")]
        with (
            subprocess.Popen(unpack, stdout=subprocess.PIPE) as process,
            tarfile.open(fileobj=process.stdout, mode="r|") as archive,
        ):
            for member in archive:
                if member.isfile() and re.search(PACKAGES[package], member.name):
                    data = archive.extractfile(member).read()
                    is_compressed = member.name.endswith((".gz", ".dz"))
                    yield (gzip.decompress(data) if is_compressed else data).decode(errors="ignore")


def split_documents(text: str, seen: set[int]) -> Iterator[str]:
    """Join the paragraphs whose hashes are not in `seen` into documents of about a web page's length."""
    paragraphs = []
    for paragraph in re.findall(r"(?:.+\n?){1,40}\n*", text):
        digest = xxhash.xxh3_64_intdigest(paragraph.strip().encode())
        if digest not in seen:
            seen.add(digest)
            paragraphs.append(paragraph)
    groups = group_by_size(map(len, paragraphs), DOCUMENT_CHARACTERS)
    return ("".join(paragraphs[group.start : group.stop]) for group in groups)


def write_corpus(directory: Path) -> None:
    seen: set[int] = set()
    documents = [
        document
        for package in PACKAGES
        for text in iter_package_texts(package)
        for document in split_documents(text, seen)
    ]
    random.Random(0).shuffle(documents)
    directory.mkdir(parents=True)
    for shard in range(SHARDS):
        with zstandard.open(directory / f"part-{shard:02}.jsonl.zst", "wt", encoding="utf-8") as file:
            for text in documents[shard::SHARDS]:
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
