"""Rank 1 sends bulk data to rank 0 over 16 TCP connections, until the file that the argument names exists."""

import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

STREAMS = 16
ADDRESS = ("node0", 9100)
BLOCK = 1 << 16


def block(number: int) -> bytes:
    return number.to_bytes(8, "little") * (BLOCK // 8)


def connect() -> socket.socket:
    for _ in range(600):
        try:
            return socket.create_connection(ADDRESS)
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise TimeoutError("rank 0 does not listen")


def send(_: int) -> None:
    with connect() as connection:
        number = 0
        while not os.path.exists(sys.argv[1]):
            connection.sendall(block(number))
            number += 1
        connection.sendall(b"end")
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def receive(listener: socket.socket, flowing: threading.Barrier) -> None:
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as stream:
        number = 0
        while (data := stream.read(BLOCK)) != b"end":
            assert data == block(number), f"block {number} is wrong"
            number += 1
            if number == 50:
                flowing.wait()


with ThreadPoolExecutor(STREAMS) as threads:
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1":
        list(threads.map(send, range(STREAMS)))
    else:
        listener = socket.create_server(("", ADDRESS[1]))
        flowing = threading.Barrier(STREAMS, lambda: print("all streams flow", flush=True))
        list(threads.map(receive, [listener] * STREAMS, [flowing] * STREAMS))
        print("all streams ended whole", flush=True)
