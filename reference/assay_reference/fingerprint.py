"""Fingerprints of definitions that survive reformatting and a change of Python version."""

import ast
import hashlib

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


def fingerprints(tree: ast.Module) -> dict[str, str]:
    """The fingerprint of each top-level function and class."""
    return {
        node.name: hashlib.sha256(_spell(node).encode()).hexdigest()[:16]
        for node in tree.body
        if isinstance(node, _DEFINITIONS)
    }
