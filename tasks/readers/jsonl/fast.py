"""The fast path, which parses a block of JSON Lines with Arrow and creates no Python object for any row.

With an explicit schema, Arrow's parser is almost exact. Its result is used only if the checks in this module
prove that the exact path would produce the same batch.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from shardmill.format.types import MAX_EXACT_INTEGER, Nesting, contains_json
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.rows import Rows

_NEWLINE, _CARRIAGE_RETURN, _OPEN_BRACE, _CLOSE_BRACE = b"\n\r{}"


@dataclass(frozen=True)
class ParsedBlock:
    """A block whose every line is one row. It may be parsed before its line numbers are known.

    Attributes:
        data: The lines.
        line_ends: The end offset of each line.
        batch: Their rows.
    """

    data: bytes
    line_ends: NDArray[np.intp]
    batch: pa.RecordBatch

    def to_rows(self, first_position: int) -> Rows:
        """Number the rows.

        Args:
            first_position: The line number of the first.

        Returns:
            The rows, whose raw records are their lines.
        """

        def get_raw_record(position: int) -> bytes:
            index = position - first_position
            start = self.line_ends[index - 1] + 1 if index else 0
            return self.data[start : self.line_ends[index]].removesuffix(b"\r")

        line_count = len(self.line_ends)
        return Rows(
            self.batch, range(first_position, first_position + line_count), get_raw_record, line_count
        )


def can_parse(schema: pa.Schema) -> bool:
    """Return whether `parse_block` supports a schema.

    Args:
        schema: It must have columns, and none may contain JSON.
    """
    return bool(schema.names) and not any(map(contains_json, schema.types))


def parse_block(block: bytes, schema: pa.Schema) -> ParsedBlock | None:
    """Parse lines under a known schema. Nearly all of the work releases the GIL.

    Args:
        block: One or more complete lines.
        schema: A schema that `can_parse` accepts.

    Returns:
        The rows, or None unless every line is one object that `schema` represents exactly.
    """
    line_ends = _find_object_line_ends(block)
    if line_ends is None or len(line_ends) * len(schema) > limits.BATCH_CELLS:
        return None
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parse_options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(block), read_options, parse_options)
        table.validate(full=True)  # The parser does not validate UTF-8.
    except pa.ArrowException, UnicodeDecodeError:
        return None
    if table.num_rows != len(line_ends):
        return None
    batches = table.to_batches()
    batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    if not all(map(_is_exact, batch.columns)):
        return None
    return ParsedBlock(block, line_ends, batch)


def _find_object_line_ends(block: bytes) -> NDArray[np.intp] | None:
    """Return the end offset of each line, or None unless every line starts with "{" and ends with "}".

    No valid value continues from "}" to "{", so each such line contains at least one row. The parser's row
    count then shows whether any line contains two.
    """
    if b"\0" in block:  # The parser would treat it as the end of the input.
        return None
    data = np.frombuffer(block, np.uint8)
    line_ends = np.flatnonzero(data == _NEWLINE)
    if data[-1] != _NEWLINE:
        line_ends = np.append(line_ends, len(data))
    if data[0] != _OPEN_BRACE or (data[line_ends[:-1] + 1] != _OPEN_BRACE).any():
        return None
    last_offsets = line_ends - 1 - (data[line_ends - 1] == _CARRIAGE_RETURN)
    return line_ends if (data[last_offsets] == _CLOSE_BRACE).all() else None


def _is_exact(array: pa.Array, nesting: Nesting = Nesting.TOP_LEVEL) -> bool:
    """Return whether the exact path is certain to produce the same array."""
    if pa.types.is_struct(array.type):
        # A null field may represent an absent key, for which the exact path stores the objects as JSON.
        return all(
            field.null_count == array.null_count and _is_exact(field, nesting.enter_object())
            for field in array.flatten()
        )
    if pa.types.is_list(array.type):
        return _is_exact(array.flatten(), nesting.enter_list())
    if pa.types.is_floating(array.type) and array.null_count < len(array):
        numbers = array.drop_null().to_numpy()
        # In an object inside a list, an integral value may have been an integer, which must remain one.
        if nesting is Nesting.IN_LIST_OBJECT and (numbers == np.floor(numbers)).any():
            return False
        # A larger number may be a rounded integer, and Arrow accepts spellings of NaN that are invalid JSON.
        return bool(numbers.min() > -MAX_EXACT_INTEGER and numbers.max() < MAX_EXACT_INTEGER)
    return True
