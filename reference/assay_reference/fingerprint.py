"""Fingerprints of source code that survive reformatting and a change of Python version."""

import ast
import hashlib
from typing import Any

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _is_docstring(node: object) -> bool:
    match node:
        case ast.Expr(value=ast.Constant(value=str())):
            return True
    return False


def _spell(node: object) -> str:
    """Like `ast.dump`, less the empty fields and f-string parts that vary between versions."""
    match node:
        case ast.Constant():
            return repr(node.value)
        case ast.JoinedStr():
            parts = [_spell(part) for part in node.values]
            return f"JoinedStr({[part for part in parts if part != repr('')]})"
        case ast.AST():
            fields = sorted(ast.iter_fields(node))
            spelled = [f"{name}={_spell(v)}" for name, v in fields if v is not None and v != []]
            return f"{type(node).__name__}({', '.join(spelled)})"
        case list():
            return f"[{', '.join(_spell(item) for item in node if not _is_docstring(item))}]"
    return repr(node)


def fingerprint(node: ast.AST) -> str:
    return hashlib.sha256(_spell(node).encode()).hexdigest()


def fingerprints(tree: ast.Module) -> dict[str, str]:
    """A short fingerprint of each top-level function and class, which names what has changed."""
    return {
        node.name: fingerprint(node)[:16] for node in tree.body if isinstance(node, _DEFINITIONS)
    }


def difference(tree: ast.Module, pin: dict[str, Any]) -> str | None:
    """How a file differs from the pinned one, if it does. All of it is run, so all of it counts."""
    found = fingerprints(tree)
    if wrong := [name for name, pinned in pin["definitions"].items() if found.get(name) != pinned]:
        return f"these definitions are missing or changed: {', '.join(wrong)}"
    if fingerprint(tree) != pin["file"]:
        return "the imports or other statements around its definitions are changed"
    return None
