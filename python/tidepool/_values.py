"""A caller's values as the types that the service takes. Whether one is in range is for the service to say."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

INT_MAX = 2**31 - 1


def text(name: str, value: Any, default: str | None = None) -> str:
    if value is None and default is not None:
        return default
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string")
    # Half a surrogate pair has no UTF-8, so it becomes U+FFFD.
    return value if value.isascii() else value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def flag(name: str, value: Any, default: bool = False) -> bool:
    if value is not None and not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False")
    return default if value is None else value


def number(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name} must be a number")
    return float(min(max(value, -INT_MAX), INT_MAX))


def integer(name: str, value: Any) -> int | None:
    """One beyond a C++ int becomes the nearest."""
    amount = number(name, value)
    if amount is not None and not amount.is_integer():
        raise ValueError(f"{name} must be a whole number")
    return None if amount is None else int(amount)


def items(name: str, value: Any) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise ValueError(f"{name} must be a list")
    return list(value or ())


def mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{name} must be a dict")
    return value or {}


def json_object(name: str, value: Any) -> str:
    """For what the service keeps as JSON: schemas, the arguments of calls, and a template's variables."""
    if value is None:
        raise ValueError(f"{name} is required")
    return text(
        name, json.dumps(dict(mapping(name, value)), ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    )
