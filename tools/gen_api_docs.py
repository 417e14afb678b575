#!/usr/bin/env python3
"""Write docs/reference/api.md from the docstrings. It needs PyTorch."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import mixprec
import mixprec.torch

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"
HEADING = """# API reference

`tools/gen_api_docs.py` writes this page from the docstrings. Only these names are public. An array is
[any library's](../guide/arrays.md), and a format is [a name, a dtype or a `Format`](../guide/casts.md#formats).
"""
# Only mixprec makes these, so their constructors are not public.
RESULTS = ("DeviceArray", "PackedLayer", "Report", "StepResult")


def signature(name: str, value: Any) -> str:
    """With defaults and without annotations. A property has only its name."""
    if not callable(value) or name in RESULTS:
        return name
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    return name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members(owner: Any) -> Iterator[tuple[str, Any]]:
    """Those that mixprec defines."""
    if isinstance(owner, ModuleType):
        yield from ((name, getattr(owner, name)) for name in sorted(owner.__all__, key=str.lower))
    elif inspect.isclass(owner):
        ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith("mixprec")]
        for name, value in {name: value for base in ours for name, value in vars(base).items()}.items():
            if not name.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
                yield name, value


def markdown(docstring: str) -> str:
    """Google's sections become lists."""

    def section(found: re.Match[str]) -> str:
        body = inspect.cleandoc("\n" + found[2])
        if found[1] == "Returns":
            return f"Returns: {body}\n"
        items = re.sub(r"^(\w+): ", r"- `\1`: ", body, flags=re.MULTILINE)
        return f"{items}\n" if found[1] == "Args" else f"{found[1]}:\n\n{items}\n"

    text = re.sub(r"^(Args|Returns|Raises|Attributes):\n((?:    .*\n)+)", section, docstring + "\n", flags=re.MULTILINE)
    return text.replace("``", "`").replace("::\n", ":\n").strip()


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if not callable(value):
        yield f"A read-only mapping; see [autocast](../guide/training.md#autocast). It holds `{dict(value)}`."
        return
    if name not in RESULTS:
        yield f"`{signature(name, value)}`"
    yield markdown(inspect.cleandoc(value.__doc__))
    rows = []
    for member, each in members(value):
        text = markdown(inspect.cleandoc(each.__doc__ or "")).replace("\n", "\n  ").replace("\n  \n", "\n\n")
        rows.append(f"- **`.{signature(member, each)}`** {text}".rstrip())
    if rows:
        yield "Members:\n\n" + "\n".join(rows)


def page() -> str:
    parts = [HEADING.strip()]
    for module in (mixprec, mixprec.torch):
        parts.append(f"## {module.__name__}")
        parts += [part for name, value in members(module) for part in entry(name, value)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
