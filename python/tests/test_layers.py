"""Each folder imports only those below it, so that no cycle can form."""

import ast
import re
from graphlib import TopologicalSorter

from harness import ROOT

SOURCE, PACKAGE = ROOT / "src", ROOT / "python/atca"


def folder_of(path, root):
    return path.relative_to(root).parts[0].removesuffix(path.suffix)


def rust_imports():
    """The folders and top-level files that each one names. A re-export counts as the module that it comes from."""
    exports = re.findall(r"^pub use (\w+)::(.*);$", (SOURCE / "lib.rs").read_text(), re.MULTILINE)
    homes = {name: module for module, names in exports for name in re.findall(r"\b[A-Z]\w+", names)}
    imports = {folder_of(path, SOURCE): set() for path in SOURCE.rglob("*.rs") if path.stem not in ("lib", "main")}
    for path in SOURCE.rglob("*.rs"):
        code = re.sub(r"//.*", "", path.read_text())
        paths = re.findall(r"\b(?:crate" + "|super" * (path.parent == SOURCE) + r")::(\{[^;]*\}|\w+)", code)
        named = {homes.get(name, name) for text in paths for name in re.findall(r"\w+", text)}
        if (folder := folder_of(path, SOURCE)) in imports:
            imports[folder] |= named & imports.keys() - {folder}
    return imports


def test_rust_follows_the_layers_of_the_architecture_page():
    rows = re.findall(r"^\| (`src/[^|]*) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"src/(\w+)", row)}
    imports = rust_imports()
    assert depths.keys() == imports.keys() and "domain" in imports["model"]
    assert [(user, used) for user in imports for used in imports[user] if depths[used] <= depths[user]] == []


def test_the_python_package_has_no_cycle():
    imports = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules = [(prefix + alias.name).split(".") for alias in node.names]
                used = {module[1] for module in modules if module[0] == "atca" and len(module) > 1}
                imports.setdefault(folder_of(path, PACKAGE), set()).update(used - {folder_of(path, PACKAGE)})
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("nn") < order.index("train")
