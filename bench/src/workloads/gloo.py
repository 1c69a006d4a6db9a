"""Times gloo's allreduce between two ranks. Arguments: the first rank's address, this rank, the seconds, and sizes.

The first rank prints a line of `[bytes, steps, seconds]` for each size.
"""

import sys
import time

import torch
import torch.distributed as distributed

PORT = 7418
RANKS = 2


def time_steps(tensor: torch.Tensor, steps: int) -> float:
    """The seconds that the slower rank takes."""
    distributed.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        distributed.all_reduce(tensor, op=distributed.ReduceOp.MAX)
    taken = torch.tensor([time.perf_counter() - start])
    distributed.all_reduce(taken, op=distributed.ReduceOp.MAX)
    return float(taken)


def main(address: str, rank: int, seconds: float, sizes: list[int]) -> None:
    distributed.init_process_group("gloo", f"tcp://{address}:{PORT}", rank=rank, world_size=RANKS)
    for size in sizes:
        pattern = torch.arange(size // 4, dtype=torch.float32)
        warm_up_steps = 2
        step_seconds = time_steps(pattern.clone(), warm_up_steps) / warm_up_steps
        steps = max(1, round(seconds / step_seconds))

        tensor = pattern + rank
        taken = time_steps(tensor, steps)
        if not torch.equal(tensor, pattern + (RANKS - 1)):
            sys.exit("wrong data arrived")
        if rank == 0:
            print([size, steps, taken], flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), [int(size) for size in sys.argv[4:]])
