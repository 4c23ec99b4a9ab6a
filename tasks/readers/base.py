"""The interface of the classes that the registry in `shardmill.discover.formats` names."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from shardmill.discover.shard import Shard
from shardmill.storage.file import StorageOptions
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes

if TYPE_CHECKING:
    from shardmill.format.csv.schemas import ColumnTypes
    from shardmill.tasks.config.settings import Settings


class Span(NamedTuple):
    """A part of a shard that one worker reads independently of the others.

    Attributes:
        start: The offset of its first byte.
        stop: The offset after its last byte.
        row_groups: The indices of the row groups, or the format's equivalent, that it contains.
    """

    start: int
    stop: int
    row_groups: range


class PrepareContext(Protocol):
    """The services of a run that `FormatReader.prepare_shards` can use."""

    @property
    def settings(self) -> Settings:
        """The settings of the run."""

    def find_established_types(self) -> ColumnTypes:
        """Return the column types that the dataset and the settings impose on values parsed from text."""

    def map_shards[Result](
        self, function: Callable[[Shard], Result], shards: Sequence[Shard]
    ) -> dict[str, Result]:
        """Apply a function to shards on the workers.

        Args:
            function: A module-level function.
            shards: At least one shard.

        Returns:
            The results by URL. Shards that cannot be read are omitted, and conversion rejects them.
        """


class FormatReader(ABC):
    """Reads the shards of one format. Only `read_rows` is required.

    Threads share one instance, so it holds no state about a shard.

    Attributes:
        adds_partition_columns: Whether `read_rows` adds the Hive columns itself.
    """

    adds_partition_columns = False

    @abstractmethod
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        """Stream the rows of a shard.

        Args:
            shard_bytes: The shard. Reading it to the end, with `open` or `open_local_path`, hashes it.
            options: The requirements of the later stages.

        Yields:
            Consecutive batches of a few MiB.

        Raises:
            BadShardError: If the content is invalid. The caller adds the URL to the message.
        """

    def hash_shard(self, shard_bytes: ShardBytes) -> None:
        """Compute the content hash that `read_rows` would, without parsing rows.

        Args:
            shard_bytes: The shard. Its `hashes` receive the result.
        """
        deque(shard_bytes.hash_span(shard_bytes.fetch()), maxlen=0)

    def get_listed_hash(self, shard: Shard) -> str | None:
        """Get a content hash that is known without a request.

        Args:
            shard: A listed shard.

        Returns:
            The hash, or None if the shard must be read.
        """
        return None

    def split_shard(self, shard: Shard, target_bytes: int) -> list[Span]:
        """Divide a large shard among workers. `read_rows` then reads only `shard_bytes.row_groups`.

        Args:
            shard: A shard that is larger than `target_bytes`.
            target_bytes: The approximate size of a span.

        Returns:
            Spans that cover the file, or none if the shard cannot be divided.

        Raises:
            BadShardError: If the shard's index is invalid.
        """
        return []

    def prepare_shards(self, shards: Sequence[Shard], context: PrepareContext) -> Sequence[Shard]:
        """Compute what the shards of a run must share, before any of them is converted.

        Args:
            shards: All shards of this format that the run converts. There is at least one.
            context: The settings and workers of the run.

        Returns:
            The shards to convert, with the same URLs.
        """
        return shards


class Table(Protocol):
    """One version of a table: a directory whose log or index lists the live shards."""

    @property
    def url(self) -> str:
        """The URL of the directory, without credentials."""

    def list_shards(self) -> Iterable[Shard]:
        """List the live shards. A recorded shard that is not among them is removed from the dataset.

        Returns:
            The shards in row order. Each has a URL that starts with `get_table_prefix(url)`, a change token
            that changes with its rows, and a `table_entry`.
        """


class TableReader(FormatReader):
    """The reader of a format that has a `table_marker`."""

    @abstractmethod
    def open_table(self, access_url: str, options: StorageOptions | None) -> Table | None:
        """Open a source that contains the format's marker.

        Args:
            access_url: The source, which may contain credentials.
            options: The storage options of the sources.

        Returns:
            The table, or None if the marker belongs to another format that uses the same file name.
        """
