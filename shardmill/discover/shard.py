"""A shard is a file of rows: the result of discovery, and the input of a reader."""

import json
from dataclasses import dataclass, field
from urllib.parse import unquote

from shardmill.discover.formats import FormatName
from shardmill.format.csv.options import CsvOptions
from shardmill.format.partitions import Partitions
from shardmill.storage.file import File
from shardmill.storage.urls import split_query

NO_PARTITION = "{}"

_TABLE_SEPARATOR = " > "
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(slots=True, unsafe_hash=True)
class Shard:
    """One unit of conversion. It is pickled for the workers.

    Attributes:
        file: Its location, size and change token.
        format: The name of its entry in the registry.
        partition: The values of the Hive directories between the source and the file, as a JSON object.
        samples: For a set of media files, which has no file of its own: its encoded samples.
        table_entry: For a shard of a table format: what the table's log says about it. Only the format's
            reader interprets this value.
        csv_options: How to parse a CSV shard.
        csv_schema: The serialized Arrow schema under which a CSV shard, or a set's `metadata.csv`, is parsed.
    """

    file: File
    format: FormatName
    partition: str = NO_PARTITION
    samples: bytes = field(default=b"", repr=False, compare=False)
    table_entry: object = field(default=None, repr=False, compare=False)
    csv_options: CsvOptions = field(default=CsvOptions(), repr=False, compare=False)
    csv_schema: bytes = field(default=b"", repr=False, compare=False)

    @property
    def url(self) -> str:
        """The URL under which the shard is recorded. It has no credentials."""
        return self.file.url

    @property
    def partitions(self) -> Partitions:
        """The decoded `partition`."""
        return dict(json.loads(self.partition))


def get_table_prefix(table_url: str) -> str:
    """Build the prefix of the URLs of a table's shards.

    Args:
        table_url: The URL of the table.

    Returns:
        The prefix, without the query of `table_url`.
    """
    return f"{split_query(table_url)[0]}{_TABLE_SEPARATOR}"


def get_table_url(shard_url: str) -> str:
    """Invert `get_table_prefix`.

    Args:
        shard_url: The URL of a shard of a table.

    Returns:
        The URL of the table.
    """
    return shard_url.partition(_TABLE_SEPARATOR)[0]


def parse_hive_partition(url: str, base_url: str) -> str:
    """Parse directory names such as `lang=007`.

    Args:
        url: The URL of a file.
        base_url: The directory below which names count.

    Returns:
        The values by column name, as a JSON object.
    """
    path = split_query(url)[0]
    prefix = f"{split_query(base_url)[0].rstrip('/')}/"
    if "=" not in path or not path.startswith(prefix):
        return NO_PARTITION
    values = {}
    for directory in path.removeprefix(prefix).split("/")[:-1]:
        name, separator, value = directory.partition("=")
        if name and separator:
            values[unquote(name)] = None if value == _HIVE_NULL else unquote(value)
    return json.dumps(values)
