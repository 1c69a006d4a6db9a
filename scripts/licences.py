#!/usr/bin/env python3
"""Checks that every crate in a default build may be shipped with secmpi. With --notices, prints their notices."""

import json
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PERMITTED = {
    *("0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "CC0-1.0"),
    *("ISC", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib"),
    # It binds only changes to the crate's own files, and asks that the notice says where their source is.
    "MPL-2.0",
}


def cargo(*arguments: str) -> str:
    command = [str(ROOT / "scripts/cargo"), *arguments, "--locked"]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def dependencies() -> list[dict]:
    """The crates from outside the workspace that a default build compiles for this machine."""
    tree = cargo("tree", "--workspace", "--edges=normal,build", "--prefix=none", "--format={p}")
    used = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version=1"))["packages"]
    return [crate for crate in packages if crate["source"] and (crate["name"], f"v{crate['version']}") in used]


def is_permitted(expression: str) -> bool:
    """Evaluates an SPDX expression. An exception only ever grants more, so it is ignored.

    >>> [is_permitted(text) for text in ("MIT/GPL-2.0", "ISC AND (GPL-2.0 OR Apache-2.0 WITH LLVM-exception)")]
    [True, True]
    >>> [is_permitted(text) for text in ("GPL-3.0", "(MIT OR ISC) AND GPL-2.0", "")]
    [False, False, False]
    """
    expression = re.sub(r" WITH [\w.-]+", "", expression).replace("/", " OR ")
    while inner := re.search(r"\(([^()]*)\)", expression):
        expression = expression.replace(inner[0], "MIT" if is_permitted(inner[1]) else "refused")
    choices = expression.split(" OR ")
    return any(all(name.strip() in PERMITTED for name in choice.split(" AND ")) for choice in choices)


def print_notices(crate: dict) -> None:
    print(f"\n{'=' * 79}\n{crate['name']} {crate['version']}: {crate['license']}")
    print(f"Source: {crate['repository'] or 'the crate of that name'}")
    for path in sorted(Path(crate["manifest_path"]).parent.rglob("*")):
        if path.is_file() and re.match(r"(?i)licen[cs]e|copying|copyright|notice", path.name) and path.suffix != ".rs":
            print(f"\n{path.read_text(errors='replace')}")


def main() -> None:
    crates = dependencies()
    if refused := [crate for crate in crates if not is_permitted(crate["license"] or "")]:
        sys.exit("\n".join(f"{crate['name']}: the licence {crate['license']} is not permitted" for crate in refused))
    if sys.argv[1:] == ["--notices"]:
        for crate in crates:
            print_notices(crate)


if __name__ == "__main__":
    main()
