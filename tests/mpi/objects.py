"""Exchanges pickled objects through mpi4py, with a subprocess in between."""

import socket
import subprocess

from mpi4py import MPI


def main() -> None:
    world = MPI.COMM_WORLD
    hosts = world.allgather(socket.gethostname())
    # Python programs start other programs freely, which must not disturb the rank's connections.
    subprocess.run(["true"], check=True)
    received = world.alltoall([bytes([world.rank, peer]) * 500_000 for peer in range(world.size)])
    assert received == [bytes([peer, world.rank]) * 500_000 for peer in range(world.size)], "CORRUPT"
    if world.rank == 0:
        print(f"mpi4py ok: {world.size} ranks on {len(set(hosts))} hosts")


main()
