"""Length-prefixed messages on a worker's socket. Reads are unbuffered, so that the socket can be polled."""

import socket

_HEADER_BYTES = 8


def send_message(connection: socket.socket, payload: bytes) -> None:
    """Send one message.

    Args:
        connection: A blocking socket.
        payload: The message's content.

    Raises:
        ConnectionError: If the peer has closed `connection`.
    """
    connection.sendall(len(payload).to_bytes(_HEADER_BYTES) + payload)


def receive_message(connection: socket.socket) -> bytearray:
    """Block until the next message is complete.

    Args:
        connection: A blocking socket.

    Returns:
        Its payload.

    Raises:
        ConnectionError: If the peer closes `connection` first.
    """
    payload_nbytes = int.from_bytes(_receive_exactly(connection, _HEADER_BYTES))
    return _receive_exactly(connection, payload_nbytes)


def _receive_exactly(connection: socket.socket, nbytes: int) -> bytearray:
    buffer = bytearray(nbytes)
    unfilled = memoryview(buffer)
    while unfilled:
        received_nbytes = connection.recv_into(unfilled)
        if not received_nbytes:
            raise ConnectionError("The peer closed the connection.")
        unfilled = unfilled[received_nbytes:]
    return buffer
