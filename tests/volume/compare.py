"""Compares a volume on two nodes with a local file system.

    compare.py record SEED STEPS [NODE]  invents steps, does them in ./tree, and writes them and the results to ./steps
    compare.py play                      on two ranks: does ./steps in ./tree, and demands the same results
    compare.py judge FIRST TREE...       demands that each TREE is as after some step, from FIRST on and in order

Each step that changes something is one system call. The other node looks at what it touches both before and after, so
anything that this node cached and failed to drop shows as a different result. With NODE, the steps end with a stretch
in which nothing is synced, and in which that node is to be killed.
"""

import errno
import hashlib
import json
import os
import random
import socket
import stat
import sys
import time
from typing import Any

PORT = 7000
NAMES = "abcde"
MAX_SLOTS = 6
# Times before this were set by a step, and so are the same everywhere.
SET_TIMES = 10**9
UNSYNCED_STEPS = 600


def checksum(data: bytes) -> str:
    return f"{len(data)} {hashlib.md5(data).hexdigest()}"


def describe(found: os.stat_result) -> list:
    modified = int(found.st_mtime) if found.st_mtime < SET_TIMES else "recent"
    if stat.S_ISDIR(found.st_mode):
        return [oct(found.st_mode), modified]
    return [oct(found.st_mode), modified, found.st_size, found.st_nlink]


def contents(path: str) -> str | list[str]:
    if os.path.islink(path):
        return os.readlink(path)
    if os.path.isdir(path):
        return sorted(os.listdir(path))
    with open(path, "rb") as file:
        return checksum(file.read())


def paths_below(top: str) -> list[str]:
    return sorted(os.path.join(parent, name) for parent, folders, files in os.walk(top) for name in folders + files)


def fingerprint(top: str) -> str:
    tree = [[os.path.relpath(path, top), describe(os.lstat(path)), contents(path)] for path in paths_below(top)]
    return checksum(json.dumps(tree).encode())


class Calls:
    """What a step can do. Open files are kept in numbered slots."""

    def __init__(self) -> None:
        self.files: dict[int, int] = {}

    def run(self, name: str, *arguments: object) -> object:
        try:
            return (getattr(self, name, None) or getattr(os, name))(*arguments)
        except OSError as error:
            return errno.errorcode[error.errno]

    def open(self, slot: int, path: str, flags: int) -> None:
        self.files[slot] = os.open(path, flags, 0o644)

    def close(self, slot: int) -> None:
        os.close(self.files.pop(slot))

    def write(self, slot: int, offset: int, length: int, seed: int) -> int:
        return os.pwrite(self.files[slot], random.Random(seed).randbytes(length), offset)

    def resize(self, slot: int, size: int) -> None:
        os.ftruncate(self.files[slot], size)

    def sync(self, slot: int) -> None:
        os.fsync(self.files[slot])

    def set_time(self, path: str, seconds: int) -> None:
        os.utime(path, (seconds, seconds), follow_symlinks=False)

    def look_at_slot(self, slot: int) -> list:
        return [checksum(os.pread(self.files[slot], 8 << 20, 0)), describe(os.fstat(self.files[slot]))]

    def read(self, path: str) -> str | list[str]:
        return contents(path)

    def look(self, path: str) -> list:
        # A kernel is allowed to keep more of what it is asked for repeatedly.
        for _ in range(2):
            os.path.lexists(path)
        return [describe(os.lstat(path)), contents(path)]


class Recorder:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.calls = Calls()
        self.steps: list[dict[str, Any]] = []
        # The node and the flags of each open slot.
        self.slots: dict[int, tuple[int, int]] = {}
        self.nodes = [0, 1]

    def step(self, node: int, *call: object) -> object:
        result = self.calls.run(*call)
        self.steps.append({"node": node, "call": call, "result": result})
        return result

    def change(self, node: int, *call: object) -> object:
        result = self.step(node, *call)
        self.steps[-1]["tree"] = fingerprint("tree")
        return result

    def writable_slots(self) -> list[int]:
        return [slot for slot, (_, flags) in self.slots.items() if flags & os.O_RDWR]

    def look(self, paths: list[str]) -> None:
        written = {os.fstat(self.calls.files[slot]).st_ino for slot in self.writable_slots()}
        for node in self.random.sample(self.nodes, len(self.nodes)):
            for path in paths:
                # The size of a file that one node is writing may lag until another opens it.
                if os.path.lexists(path) and os.lstat(path).st_ino in written:
                    self.step(node, "read", path)
                self.step(node, "look", path)
        for slot, (node, _) in self.slots.items():
            if node in self.nodes and self.random.random() < 0.5:
                self.step(node, "look_at_slot", slot)

    def any_directory(self) -> str:
        directories = [path for path in paths_below("tree") if os.path.isdir(path) and path.count("/") < 3]
        return self.random.choice(["tree", *directories])

    def any_name(self) -> str:
        return f"{self.any_directory()}/{self.random.choice(NAMES)}"

    def any_path(self) -> str:
        existing = paths_below("tree")
        return self.random.choice(existing) if existing and self.random.random() < 0.9 else self.any_name()

    def any_length(self) -> int:
        return self.random.randint(1, self.random.choice([100] * 20 + [9000] * 15 + [100_000] * 4 + [1_500_000]))

    def open(self, node: int, path: str, flags: int) -> int | None:
        slot = len(self.steps)
        if os.path.isdir(path) or self.change(node, "open", slot, path, flags) is not None:
            return None
        self.slots[slot] = (node, flags)
        return slot

    def close(self, slot: int) -> None:
        self.step(self.slots.pop(slot)[0], "close", slot)

    def write(self, slot: int) -> None:
        offset = self.random.choice([0, self.any_length()])
        self.change(self.slots[slot][0], "write", slot, offset, self.any_length(), len(self.steps))

    def write_file(self, node: int, path: str) -> None:
        flags = self.random.choice([0, os.O_TRUNC, os.O_APPEND, os.O_EXCL])
        slot = self.open(node, path, os.O_RDWR | os.O_CREAT | flags)
        if slot is not None:
            self.write(slot)
            self.close(slot)

    def use_slots(self, node: int, path: str) -> None:
        own = [slot for slot, (holder, _) in self.slots.items() if holder == node]
        writable = [slot for slot in self.writable_slots() if slot in own]
        chance = self.random.random()
        if writable and chance < 0.4:
            self.write(self.random.choice(writable))
        elif writable and chance < 0.5:
            self.change(node, "resize", self.random.choice(writable), self.any_length())
        elif own and (chance < 0.7 or len(self.slots) >= MAX_SLOTS):
            self.close(self.random.choice(own))
        else:
            self.open(node, path, self.random.choice([os.O_RDONLY, os.O_RDWR, os.O_RDWR | os.O_CREAT]))

    def one_round(self) -> None:
        node = self.random.choice(self.nodes)
        old, new = self.any_path(), self.any_name()
        is_empty_directory = os.path.isdir(old) and not os.path.islink(old) and not os.listdir(old)
        burst = [f"{os.path.dirname(new)}/{name}" for name in NAMES]
        choices = [
            (3, [old], [("rmdir" if is_empty_directory else "unlink", old)]),
            (1, [old], [("rmdir", old)]),
            (2, [new], [("mkdir", new, 0o755)]),
            (4, [old, new], [("rename", old, new)]),
            (1, [old, new], [("rename", old, new), ("rename", new, old)]),
            (2, [old, new], [] if os.path.islink(old) else [("link", old, new)]),
            (1, [new], [("symlink", self.random.choice(NAMES), new)]),
            (2, [old], [("chmod", old, 0o700 | self.random.randrange(0o100))]),
            (2, [old], [("set_time", old, self.random.randrange(SET_TIMES))]),
            (1, [old], [("truncate", old, self.any_length())]),
            (3, [old], "write"),
            (1, [new], "write"),
            (1, burst, "replace"),
            (6, [old], "slots"),
        ]
        _, paths, action = self.random.choices(choices, [weight for weight, _, _ in choices])[0]
        watched = sorted({*paths, *map(os.path.dirname, paths), self.any_path()})

        # Where no other node has looked for a while, a node makes files without asking the server.
        if action != "replace":
            self.look(watched)
        if action == "slots":
            self.use_slots(node, old)
        elif action in ("write", "replace"):
            for path in paths:
                if action == "replace":
                    self.change(node, "unlink", path)
                self.write_file(node, path)
        else:
            for call in action:
                self.change(node, *call)
        self.look(watched)

    def sync_a_write(self) -> None:
        """A commit holds the whole volume, so all steps up to this write must outlast a crash."""
        node = self.random.choice(self.nodes)
        slot = self.open(node, "tree/journal", os.O_RDWR | os.O_CREAT)
        if slot is not None:
            self.write(slot)
            written = len(self.steps) - 1
            self.step(node, "sync", slot)
            self.steps[-1]["say"] = f"synced {written}"
            self.close(slot)


def record(seed: int, count: int, victim: int | None = None) -> None:
    recorder = Recorder(seed)
    recorder.change(0, "mkdir", "tree", 0o755)
    while len(recorder.steps) < count:
        recorder.one_round()
        if recorder.random.random() < 0.02:
            recorder.sync_a_write()
    recorder.sync_a_write()
    if victim is not None:
        recorder.steps[-1]["say"] = "ready to crash"
        # The second node may take its last changes with it. Had the first made later ones, no step would match.
        recorder.nodes = [0, 1] if victim == 0 else [1]
        end = len(recorder.steps) + UNSYNCED_STEPS
        while len(recorder.steps) < end:
            recorder.one_round()
        recorder.steps.append({"node": 0, "call": ["read", "tree"], "result": contents("tree"), "hangs": True})
    with open("steps", "w") as file:
        json.dump(recorder.steps, file)


def connect(rank: int) -> socket.socket:
    if rank == 0:
        connection, _ = socket.create_server(("", PORT)).accept()
    else:
        while (connection := socket.socket()).connect_ex(("node0", PORT)) != 0:
            connection.close()
            time.sleep(0.05)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def play() -> None:
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    with open("steps") as file:
        steps = json.load(file)
    peer, calls, turn = connect(rank), Calls(), 0
    for number, step in enumerate(steps):
        if step["node"] != turn:
            turn = step["node"]
            if turn != rank:
                peer.sendall(b".")
            elif not peer.recv(1):
                sys.exit("the other rank has ended")
        if turn != rank:
            continue
        if "hangs" in step:
            break
        result = calls.run(*step["call"])
        if result != step["result"]:
            changes = [[earlier["node"], earlier["call"]] for earlier in steps[:number] if "tree" in earlier]
            sys.exit(f"step {number} gave {result} instead of {step}, after {changes[-5:]}")
        if "say" in step:
            print(step["say"], flush=True)
    while "hangs" in steps[-1]:
        time.sleep(1000)


def judge(first: int, trees: list[str]) -> None:
    with open("steps") as file:
        states = [(number, step["tree"]) for number, step in enumerate(json.load(file)) if "tree" in step]
    for tree in trees:
        found = fingerprint(tree)
        matches = [number for number, state in states if state == found]
        if not matches or matches[-1] < first:
            sys.exit(f"{tree} is as after the steps {matches}, and must be as after step {first} or a later one")
        first = min(number for number in matches if number >= first)
        print(f"{tree} is as after {'the last step' if found == states[-1][1] else f'step {first}'}")


if __name__ == "__main__":
    os.umask(0o022)
    if sys.argv[1] == "record":
        record(*map(int, sys.argv[2:]))
    elif sys.argv[1] == "play":
        play()
    else:
        judge(int(sys.argv[2]), sys.argv[3:])
