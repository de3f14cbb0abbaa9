"""What each native part of the head stands in for.

A native part computes what some stock code does. It names that code, with a fingerprint of it and of all that
it calls. If the code is edited or patched, the fingerprint changes, and the plan keeps the stock part. Once
the kernels do the same again, put here what `python -m plsc.step.native_parts` prints.
"""

import ast
import hashlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

STANDS_IN_FOR = {
    "start values": {"plsc.head.start_values:start_values": "8b0679639acb"},
    "sampler": {"plsc.head.sampler:draw": "0bd1a9a97806"},
    "softmax": {"plsc.head.softmax:LocalSoftmax": "88dec43fbb70"},
    "row update": {
        "passes.row_update:MomentumUpdate.apply": "8195b87bdb09",
        "passes.adaptive_update:AdaptiveUpdate.apply": "850b175f691a",
        "passes.lazy_table:LazyTable.refresh": "f370ad9a5457",
        "plsc.step.passes.storage:rounded": "e37030deea4c",
    },
}


def edited() -> dict[str, str]:
    """Each native part whose stock code has changed, and that code's name."""
    parts = STANDS_IN_FOR.items()
    return {part: name for part, code in parts for name in code if fingerprint(name) != code[name]}


def fingerprint(name: str) -> str:
    """Comments, docstrings, annotations and layout do not count."""
    return hashlib.sha256(repr(list(_contents(pkgutil.resolve_name(name), set()))).encode()).hexdigest()[:12]


def _contents(thing: Any, seen: set[Any]) -> Iterator[object]:
    if type(thing) in (int, float):
        yield thing
    elif isinstance(thing, type | FunctionType) and thing not in seen and _has_arithmetic(thing.__module__):
        seen.add(thing)
        if isinstance(thing, type):
            # A dataclass writes some methods itself, differently in each Python.
            written = [each for name, each in vars(thing).items() if name == "__init__" or name[:2] != "__"]
            parts = [*thing.__bases__, *written]
        else:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(thing)))
            except (OSError, SyntaxError):
                return
            nodes = list(_nodes(tree))
            yield from ((type(node).__name__, *_leaves(node)) for node in nodes)
            parts = [_referent(node, thing.__globals__) for node in nodes]
        for part in parts:
            yield from _contents(part, seen)


def _has_arithmetic(module: str | None) -> bool:
    return module != "passes.ir" and str(module).partition(".")[0] not in (
        "builtins",
        "enum",
        "math",
        "numpy",
        "paddle",
    )


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            if isinstance(child, ast.AST) and name not in ("annotation", "returns") and not is_docstring:
                yield from _nodes(child)
    yield ast.Pass()  # where the node ends


def _leaves(node: ast.AST) -> list[object]:
    return [value for _, value in ast.iter_fields(node) if isinstance(value, str | int | float)]


def _referent(node: ast.AST, names: dict[str, Any]) -> Any:
    """What a global name, or `module.name`, stands for now."""
    if isinstance(node, ast.Attribute) and isinstance(owner := _referent(node.value, names), ModuleType):
        return getattr(owner, node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


if __name__ == "__main__":
    for code in STANDS_IN_FOR.values():
        print(*(f'"{name}": "{fingerprint(name)}"' for name in code), sep="\n")
