"""Prints the Python package's public names and parameters, one a line, without importing it."""

import ast
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "moe-py/python/moe_cpu"


def find(path: Path, name: str) -> tuple[Path, ast.stmt | None]:
    """The definition of `name`, following relative imports."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return path, node
        if isinstance(node, ast.ImportFrom) and node.level and any(alias.name == name for alias in node.names):
            return find(path.parents[node.level - 1] / f"{node.module}.py", name)
    return path, None


def describe(name: str, path: Path, node: ast.stmt | None) -> Iterator[str]:
    yield name
    if isinstance(node, ast.FunctionDef):
        given = node.args
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
        for at, (argument, default) in enumerate(zip(given.args + given.kwonlyargs, defaults, strict=True)):
            place = at if at < len(given.args) else "keyword"
            yield f"{name}({place}: {argument.arg}{f'={ast.unparse(default)}' if default else ''})"
    elif isinstance(node, ast.ClassDef):
        for base in node.bases:
            yield from describe(name, *find(path, ast.unparse(base)))
        for member in node.body:
            if isinstance(member, ast.AnnAssign) and not ast.unparse(member.target).startswith("_"):
                yield f"{name}.{ast.unparse(member.target)}"
            # Constructors that only point to `from_pretrained` are not for users.
            elif isinstance(member, ast.FunctionDef) and ast.get_docstring(member) != "Use `from_pretrained`.":
                if member.name.endswith("__") or not member.name.startswith("_"):
                    yield from describe(f"{name}.{member.name}", path, member)


for file in ["__init__.py", "distributed.py", "kt/__init__.py", "llama_cpp.py", "transformers/__init__.py"]:
    module = f"moe_cpu.{file}".removesuffix(".py").removesuffix("__init__").rstrip("./")
    for statement in ast.parse((PACKAGE / file).read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            for public in ast.literal_eval(statement.value):
                print(*describe(f"{module}.{public}", *find(PACKAGE / file, public)), sep="\n")
