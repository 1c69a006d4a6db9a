#!/usr/bin/env python3
"""Usage: check.py VERIFPAL MODEL...

Verifpal must find no attack on a model, and one on each of its mutations. A mutation is a comment of the form
`// without WHAT: OLD => NEW && OLD => NEW`.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


def variants(text: str) -> Iterator[tuple[str | None, str]]:
    """The model itself, and then each mutation with its name."""
    model = re.sub(r"//.*", "", text)
    yield None, model
    for name, changes in re.findall(r"^// (without [^:]+): (.*)$", text, re.MULTILINE):
        mutated = model
        for old, new in (change.split(" => ") for change in changes.split(" && ")):
            if old not in mutated:
                sys.exit(f"{name}: the model has no {old!r}")
            mutated = mutated.replace(old, new)
        yield name, mutated


def finds_attack(verifpal: str, model: str) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".vp") as file:
        print(model, file=file, flush=True)
        # Verifpal asks the network for a newer version of itself only when it writes to a terminal.
        command = [verifpal, "verify", "--quiet", "--fail-on-attack", file.name]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, 2):
        sys.exit(result.stdout + result.stderr)
    return result.returncode == 2


def main(verifpal: str, *paths: str) -> None:
    wrong = 0
    for path in paths:
        for name, model in variants(Path(path).read_text()):
            found = finds_attack(verifpal, model)
            expected = found == (name is not None)
            wrong += not expected
            verdict = "attack found" if found else "no attack found"
            print(f"{'ok' if expected else 'WRONG':<6}{path} {name or 'as it stands'}: {verdict}", flush=True)
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
