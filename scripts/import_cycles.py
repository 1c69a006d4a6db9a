#!/usr/bin/env python3
"""Usage: scripts/import_cycles.py [DIRECTORY...]

Fails if Rust files import each other in a circle, and prints the imports that close each circle.

A file imports another if it names something that the other defines, in a `use` or in a path such as `crate::a::b()`.
A name that is only re-exported counts for the file that defines it. Unit tests in a `#[cfg(test)]` module do not count.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \b[bc]?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.[^']*|[^'\\])'""",
    re.DOTALL | re.VERBOSE,
)
TEST_MODULE = re.compile(r"#\[cfg\(test\)\]\s*mod \w+ \{")
MODULE = re.compile(r"\bmod (\w+);")
MODULE_ELSEWHERE = re.compile(r'#\[path = "([^"]+)"\]\s*(?:#\[.*\]\s*)*mod (\w+);')
USE = re.compile(r"(\bpub(?:\([^)]*\))?\s+)?\buse\s+([^;]+);")
QUALIFIED_NAME = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
# An alias can lead to itself, as a macro's `pub(crate) use name;` does.
MAX_ALIASES = 16

# A path such as `crate::job::Job`, split at each `::`.
RustPath = tuple[str, ...]


def without_comments_and_literals(source: str) -> str:
    """
    >>> without_comments_and_literals('''f("a::b // c", '"', g::<'a>); // crate::x''')
    "f(, , g::<'a>); "
    """
    return COMMENT_OR_LITERAL.sub("", source)


def without_test_modules(code: str) -> str:
    """
    >>> without_test_modules("a #[cfg(test)] mod tests { fn f() { } } b")
    'a  b'
    """
    while start := TEST_MODULE.search(code):
        end = start.end()
        depth = 1
        while depth > 0:
            depth += {"{": 1, "}": -1}.get(code[end], 0)
            end += 1
        code = code[: start.start()] + code[end:]
    return code


def imported_names(tree: str) -> Iterator[tuple[str, RustPath]]:
    """Each name that a `use` brings in, with the path that it stands for.

    >>> list(imported_names("crate::{a::{self, B as C}, d}"))
    [('a', ('crate', 'a')), ('C', ('crate', 'a', 'B')), ('d', ('crate', 'd'))]
    """
    prefixes: list[RustPath] = [()]
    path: RustPath = ()
    alias = None
    for token in re.findall(r"\bas\s+\w+|\w+|[{},*]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] if path == ("self",) else prefixes[-1] + path
                yield alias or whole[-1], whole
            if token == "}":
                prefixes.pop()
            path, alias = (), None
        elif len(token.split()) == 2:
            alias = token.split()[1]
        else:
            path += (token,)


@dataclass(eq=False)
class Module:
    """A module that has a file of its own."""

    file: Path
    parent: "Module | None"
    # Its file is another crate's, and is included with `#[path]`.
    is_borrowed: bool = False
    children: dict[str, "Module"] = field(default_factory=dict)
    # What each name from a `use` stands for.
    aliases: dict[str, RustPath] = field(default_factory=dict)
    # The paths that its code depends on.
    paths: list[RustPath] = field(default_factory=list)

    def root(self) -> "Module":
        return self.parent.root() if self.parent else self

    def with_descendants(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.with_descendants()

    def resolve(self, path: RustPath, aliases_followed: int = 0) -> "Module | None":
        """The module that defines what `path` names, or None if that is in another crate."""
        first, rest = path[0], path[1:]
        start = {"crate": self.root(), "super": self.parent, "self": self}.get(first) or self.children.get(first)
        if start is None:
            is_alias = first in self.aliases and aliases_followed < MAX_ALIASES
            return self.resolve(self.aliases[first] + rest, aliases_followed + 1) if is_alias else None
        leads_further = rest and (rest[0] == "super" or rest[0] in start.children or rest[0] in start.aliases)
        return start.resolve(rest, aliases_followed) if leads_further else start


def read_module(file: Path, parent: Module | None, sources: dict[Path, str]) -> Module:
    module = Module(file, parent)
    code = without_test_modules(without_comments_and_literals(sources[file]))
    body = USE.sub("", code)
    words = set(re.findall(r"\w+", MODULE.sub("", body)))
    for visibility, tree in USE.findall(code):
        for name, path in imported_names(tree):
            module.aliases[name] = path
            is_only_reexported = visibility and name not in words
            if not is_only_reexported:
                module.paths.append(path)
    module.paths += [tuple(name.split("::")) for name in QUALIFIED_NAME.findall(body)]

    owns_its_directory = parent is None or file.name == "mod.rs"
    directory = file.parent if owns_its_directory else file.with_suffix("")
    elsewhere = {name: file.parent / path for path, name in MODULE_ELSEWHERE.findall(sources[file])}
    for name in MODULE.findall(code):
        if name in elsewhere:
            module.children[name] = Module(Path(os.path.normpath(elsewhere[name])), module, is_borrowed=True)
            continue
        for candidate in (directory / f"{name}.rs", directory / name / "mod.rs"):
            if candidate in sources:
                module.children[name] = read_module(candidate, module, sources)
    return module


def import_graph(sources: dict[Path, str]) -> dict[Path, set[Path]]:
    """For each file, the other files that it imports.

    >>> lib, a, b = Path("lib.rs"), Path("a.rs"), Path("b.rs")
    >>> graph = import_graph({lib: "mod a; mod b; pub use b::B;", a: "use crate::B;", b: "fn f() { super::a::g() }"})
    >>> graph == {lib: set(), a: {b}, b: {a}}
    True
    """
    graph: dict[Path, set[Path]] = {}
    visited: set[Path] = set()
    # A file that no other has declared as a module is the root of a crate. Parents come before their children.
    for file in sorted(sources, key=lambda file: (len(file.parts), file.name not in ("lib.rs", "main.rs"))):
        if file in visited:
            continue
        for module in read_module(file, None, sources).with_descendants():
            modules = [module.resolve(path) for path in module.paths]
            imported = {other.file for other in modules if other} - {module.file}
            graph.setdefault(module.file, set()).update(imported)
            if not module.is_borrowed:
                visited.add(module.file)
    return graph


def circles(graph: dict[Path, set[Path]]) -> list[list[Path]]:
    """Each largest set of files that all lead to each other.

    >>> circles({"a": {"b"}, "b": {"c"}, "c": {"a", "d"}, "d": set()})
    [['a', 'b', 'c']]
    >>> circles({"a": {"b", "c"}, "b": {"c"}, "c": set()})
    []
    """
    reachable: dict[Path, set[Path]] = {}
    for start in graph:
        reachable[start] = set()
        pending = [start]
        while pending:
            new = graph[pending.pop()] - reachable[start]
            reachable[start] |= new
            pending += new
    groups = {frozenset(other for other in reachable[file] if file in reachable[other]) for file in graph}
    return sorted(sorted(group) for group in groups if group)


def main() -> int:
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *sys.argv[1:]]
    names = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    files = [Path(name) for name in names if name.endswith(".rs") and (ROOT / name).exists()]
    graph = import_graph({file: (ROOT / file).read_text() for file in files})
    found = circles(graph)
    for circle in found:
        print(f"these {len(circle)} files import each other; move what they share into a file of its own:")
        for file in circle:
            imported = sorted(str(other.relative_to(common_directory(circle))) for other in graph[file] & set(circle))
            print(f"  {file} imports {', '.join(imported)}")
    return 1 if found else 0


def common_directory(files: list[Path]) -> Path:
    """
    >>> str(common_directory([Path("a/b/c.rs"), Path("a/d.rs")]))
    'a'
    """
    return next(directory for directory in files[0].parents if all(directory in file.parents for file in files))


if __name__ == "__main__":
    sys.exit(main())
