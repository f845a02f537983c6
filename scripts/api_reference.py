"""Makes docs/api.md from the code: python scripts/api_reference.py > docs/api.md"""

import inspect
from collections.abc import Iterator
from typing import Any

import assay_catalog
import torch_assay

HEAD = """\
# API reference

Signatures and docstrings, made from the code by `scripts/api_reference.py`.
[The utilities](reference.md) says how each differs from its original. For C++, see
[Set-up](setup.md#from-c).
"""


def signature(name: str, value: Any) -> str:
    """Without annotations, which the package gives to type checkers."""
    try:
        found = inspect.signature(value)
    except ValueError:  # An exception has no signature of its own.
        return name
    kept = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(kept)}"


def entries(name: str, value: Any) -> Iterator[str]:
    text = inspect.cleandoc(value.__doc__ or "").rpartition("\n--\n\n")[2]
    # A dataclass without a docstring is given its signature as one.
    text = "" if text.startswith(f"{name}(") else text
    yield f"```python\n{signature(name, value)}\n```\n\n{text}".rstrip()
    has_methods = name in torch_assay.__all__ and inspect.isclass(value)
    for member in vars(value) if has_methods else ():
        method = getattr(value, member, None)
        if not member.startswith("_") and callable(method) and method.__doc__:
            yield from entries(f"{name}.{member}", method)


def page() -> str:
    parts = [HEAD.rstrip()]
    for package in (torch_assay, assay_catalog):
        parts.append(f"## `{package.__name__}`\n\n{inspect.getdoc(package)}")
        for name in sorted(package.__all__, key=str.lower):
            parts += [f"### `{name}`", *entries(name, getattr(package, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
