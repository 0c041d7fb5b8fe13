"""Silent changes: how one call binds on the release that it was written for, and on a later one."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from te_compat._src.audit import behaviour
from te_compat._src.audit.trace import Binding


class Change(NamedTuple):
    rule: str
    subject: str
    before: str
    after: str
    doubt: str = ""


def between(old: Binding, new: Binding) -> Iterator[Change]:
    for at, (was, now) in enumerate(
        zip(old.positions[: old.by_position], new.positions, strict=False)
    ):
        if was != now and behaviour.other_name(was) != now:
            has_moved = was in new.positions or now in old.positions
            doubt = "" if has_moved else "that may be only a new name"
            yield Change("shifted-argument", str(at + 1), was, now, doubt)
            if has_moved:
                break
    for name, was in old.defaults.items():
        now = new.defaults.get(name, was)
        if was == now:
            continue
        if name.startswith("$"):
            yield Change("fused-default", name, was, now)
        elif (new.key, name) == (behaviour.ATTENTION_LAYER, "dtype"):
            yield Change("layer-dtype-omitted", name, was, now)
        else:
            is_plain = _kind(was) is not None and _kind(was) == _kind(now)
            doubt = "" if is_plain else "the two may mean the same"
            yield Change("changed-default", name, was, now, doubt)


def _kind(default: str) -> str | None:
    """Defaults of one kind that read differently are different. None often means "as usual"."""
    node = ast.parse(default, mode="eval").body
    if isinstance(node, ast.Attribute):
        return ast.unparse(node.value)
    try:
        return None if ast.literal_eval(node) is None else "literal"
    except ValueError:
        return None
