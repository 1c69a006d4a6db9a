"""Runs mpi4py's own tests as one MPI rank, and logs each outcome at once, so that a crash loses none.

Usage: mpi4py_suite.py TEST_DIRECTORY LOG EXCLUDED
Each rank appends `OUTCOME TEST` lines to LOG.RANK. EXCLUDED is a file of tests to leave out.
"""

import faulthandler
import os
import sys
import threading
import unittest
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mpi4py import MPI

# A test that hangs ends the job after this long, with a traceback.
PATIENCE_SECONDS = 60
# The tests of locks are short, and under Open MPI 5 many hang over plaintext.
LOCK_PATIENCE_SECONDS = 12


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from flatten(item)
        else:
            yield item


def is_of_locks(test: unittest.TestCase) -> bool:
    return test.id().startswith("test_util_sync.")


@contextmanager
def polling() -> Iterator[None]:
    """Polls MPI from a second thread.

    The locks of test_util_sync spin on a window without polling. Over TCP, encrypted or not, a put lands only when its
    target polls, so left alone they hang or pass by chance.
    """
    done = threading.Event()

    def poll() -> None:
        while not done.wait(0.0005):
            MPI.COMM_SELF.Iprobe()

    thread = threading.Thread(target=poll)
    thread.start()
    yield
    done.set()
    thread.join()


def run(test: unittest.TestCase) -> str:
    result = unittest.TestResult()
    # A suite, so that class and module fixtures run.
    with polling() if is_of_locks(test) else nullcontext():
        unittest.TestSuite([test]).run(result)
    for _, trace in result.errors + result.failures:
        print(test.id(), trace, file=sys.stderr)
    if not result.wasSuccessful():
        return "failed"
    return "skipped" if result.skipped else "passed"


def main(directory: str, log_prefix: str, excluded_file: str) -> None:
    if MPI.get_vendor()[1] >= (5, 0, 0):
        # Across hosts, Open MPI 5 crashes or hangs in these tests at random, over plaintext too.
        os.environ["MPI4PY_TEST_SPAWN"] = "0"
    excluded = set(Path(excluded_file).read_text().splitlines())
    tests = [test for test in flatten(unittest.defaultTestLoader.discover(directory)) if test.id() not in excluded]
    world = MPI.COMM_WORLD.Dup()
    with open(f"{log_prefix}.{world.rank}", "a", buffering=1) as log:
        for test in tests:
            patience = LOCK_PATIENCE_SECONDS if is_of_locks(test) else PATIENCE_SECONDS
            faulthandler.dump_traceback_later(patience, exit=True)
            print("started", test.id(), file=log)
            outcome = run(test)
            # Keeps a crash or a hang with the test that caused it.
            world.Barrier()
            print(outcome, test.id(), file=log)
            world.Barrier()
    world.Free()


if __name__ == "__main__":
    main(*sys.argv[1:])
