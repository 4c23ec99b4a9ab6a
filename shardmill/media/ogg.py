"""Split a chained Ogg file into its links. libsndfile reads only the first, and skips corrupt pages."""

import zlib

_CAPTURE_PATTERN = b"OggS"
_PAGE_HEADER_SIZE = 27
_FLAGS_OFFSET = 5
_CRC_START, _CRC_END = 22, 26
_BEGINS_STREAM = 0x02
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def split_ogg(data: bytes) -> list[bytes]:
    """Split a chain into its links, as RFC 3533 defines them.

    Args:
        data: The file's bytes.

    Returns:
        Each link as a file. Tags after a link are dropped.

    Raises:
        ValueError: A page is incomplete or fails its CRC, or other bytes interrupt a link.
    """
    links = []
    link_start = end = 0
    is_in_first_pages = True
    while (offset := data.find(_CAPTURE_PATTERN, end)) >= 0:
        page = _read_page(data, offset)
        begins_stream = bool(page[_FLAGS_OFFSET] & _BEGINS_STREAM)
        if begins_stream and not is_in_first_pages:
            links.append(data[link_start:end])
            link_start = offset
        elif offset != end:
            raise ValueError(f"it is corrupt: bytes {end:,} to {offset:,} are not an Ogg page")
        end = offset + len(page)
        is_in_first_pages = begins_stream
    return [*links, data[link_start:end]]


def _read_page(data: bytes, offset: int) -> bytes:
    table_start = offset + _PAGE_HEADER_SIZE
    segment_count = int.from_bytes(data[table_start - 1 : table_start])
    table_end = table_start + segment_count
    end = table_end + sum(data[table_start:table_end])
    if end > len(data):
        raise ValueError(f"it is truncated: it has {len(data):,} bytes, and an Ogg page ends at {end:,}")
    page = data[offset:end]
    if page[_CRC_START:_CRC_END] != _compute_crc(page[:_CRC_START] + bytes(4) + page[_CRC_END:]):
        raise ValueError(f"it is corrupt: the Ogg page at byte {offset:,} fails its CRC")
    return page


def _compute_crc(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with the opposite bit order, and without the initial and final inversion."""
    crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return crc.to_bytes(4).translate(_REVERSED_BITS)
