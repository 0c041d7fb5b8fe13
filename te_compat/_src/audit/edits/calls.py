"""Rewriting a call's arguments so that another signature gets what the old one got."""

import ast
import re
from collections.abc import Mapping

from te_compat._src.audit.api import facts, signatures, successors
from te_compat._src.audit.api.facts import Release
from te_compat._src.audit.api.signatures import Shape
from te_compat._src.audit.edits import imports, unneeded
from te_compat._src.audit.edits.comma_list import CommaList, Item
from te_compat._src.audit.edits.editor import Editor, NoSafeRewrite, require
from te_compat._src.audit.edits.names import UNKNOWN
from te_compat._src.audit.interpreter import syntax
from te_compat._src.audit.interpreter.trace import Binding

_RUNS_LAYER = re.compile(r"\(\)(\.(bind|clone|copy)\(\))*(\.(apply|init\w*|lazy_init|__call__))?$")
_AS_BEFORE = {
    "softmax_type": "AttnSoftmaxType.VANILLA_SOFTMAX",
    "strategy": "ReorderStrategy.DualChunkSwap",
    "is_thd": "False",
    "is_segment_ids_reordered": "False",
}
"""Required arguments that jax.attention gained, with the value that does what it did before."""
_SEQUENCE_AXIS = {"BSHD": "1", "SBHD": "0"}


def value_as_before(key: str, parameter: str) -> str | None:
    return _AS_BEFORE.get(parameter) if key.startswith("jax.attention:") else None


def direct_call(editor: Editor, key: str) -> ast.Call:
    """The call of the finding, if it can reach nothing but this function, and does so directly."""
    call, name = editor.node(ast.Call), key.partition(":")[2]
    require(not any(isinstance(x, ast.Starred) for x in call.args))
    origins = editor.names.origins(call.func)
    if name.endswith(".__call__"):
        origins = {_RUNS_LAYER.sub(".__call__", origin) for origin in origins}
    origins = {origin.removesuffix("().__init__") for origin in origins}
    require(origins and not any(UNKNOWN in origin for origin in origins))
    is_alias = len(origins) == 1 and min(origins).endswith(".ShardingResource")
    require(is_alias or all(x.replace("()", "").endswith(f".{name}") for x in origins))
    return call


def value_text(editor: Editor, release: Release, key: str, code: str, call: ast.Call) -> str:
    """A default of the function `key`, as code that works in the user's file."""
    node = ast.parse(code, mode="eval").body
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        enum = release.definition(f"{key.partition(':')[0]}:{node.value.id}")
        require(release.fact(f"{enum}.{node.attr}"))
        return f"{imports.te_reference(editor, release, enum, call.func)}.{node.attr}"
    try:
        ast.literal_eval(node)
    except ValueError:
        raise NoSafeRewrite from None
    return quoted(editor, code)


def quoted(editor: Editor, code: str) -> str:
    """A literal, with the quotes that the file prefers."""
    return code.replace("'", '"') if editor.text.count('"') >= editor.text.count("'") else code


def add(editor: Editor, call: ast.Call, arguments: Mapping[str, str]) -> str:
    texts = [f"{name}={value}" for name, value in arguments.items()]
    CommaList(editor, call).change(added=texts)
    return f"pass {', '.join(texts)}"


def arguments(call: ast.Call, old: Binding) -> dict[str, Item]:
    """The arguments that are written in the call, by parameter.

    ``partial`` and ``apply`` put others first, so positions are counted from the last.
    """
    positions = old.signature.positions[: old.shape.by_position]
    require(len(positions) == old.shape.by_position)
    pairs = list(zip(reversed(positions), reversed(call.args), strict=False))[::-1]
    return dict(pairs) | {x.arg: x for x in call.keywords if x.arg in old.shape.keywords and x.arg}


def value_of(item: Item) -> ast.expr:
    value = item.value if isinstance(item, ast.keyword) else item
    assert isinstance(value, ast.expr)
    return value


class Port:
    """Fits a call that ran as `old` to the function `key` on `release`: wholly, or not at all."""

    def __init__(self, editor: Editor, old: Binding, key: str, release: Release) -> None:
        self._editor, self._old, self._key, self._release = editor, old, key, release
        self.call = direct_call(editor, old.key)
        self._new = signatures.of(release.fact(key))
        self._written = arguments(self.call, old)
        self._keywords: dict[Item, str] = {}
        """Arguments that get another keyword."""
        self._removed: list[Item] = []
        self._added: dict[str, str] = {}
        self._by_position = 0
        self._passed: list[str] = []
        """The keywords of the new call."""
        self._steps: list[str] = []

    def write(self) -> list[str]:
        """Make the edits, and return what they do in words."""
        self._keep_positions()
        old = self._old
        for name in (
            *old.signature.positions[self._by_position : old.shape.by_position],
            *old.shape.keywords,
        ):
            self._pass_on(name)
        self._add_what_is_missing()
        if not self._added:
            self._prefer_positions()
        shape = old.shape._replace(by_position=self._by_position, keywords=tuple(self._passed))
        require(len(set(self._passed)) == len(self._passed) and self._fits(self._release, shape))
        every = map(Release, range(len(facts.VERSIONS)))
        self._editor.runs_on &= sum(x.bit for x in every if self._fits(x, shape))
        listed = CommaList(self._editor, self.call)
        for item, keyword in self._keywords.items():
            listed.name(item, keyword)
        require(self._keywords or self._removed or self._added or old.key != self._key)
        listed.change(self._removed, [f"{name}={text}" for name, text in self._added.items()])
        return self._steps + [f"pass {name}={text}" for name, text in self._added.items()]

    def _fits(self, release: Release, shape: Shape) -> bool:
        fact = release.fact(self._key) or release.fact(self._old.key)
        signature = signatures.of(fact)._replace(takes_any_keyword=False)
        return bool(fact) and not signatures.faults(self._key, signature, shape)

    def _names_now(self, name: str) -> tuple[str, ...]:
        """The parameters of the new signature that take the value of this old one."""
        new = successors.new_names(self._key, name)
        is_renamed = (
            new and set(new) <= self._new.defaults.keys() - self._old.signature.defaults.keys()
        )
        return new if is_renamed else (name,) * (name in self._new.defaults)

    def _keep_positions(self) -> None:
        old = self._old.signature.positions[: self._old.shape.by_position]
        for was, now in zip(old, self._new.positions, strict=False):
            if self._names_now(was) != (now,):
                break
            self._by_position += 1
        for was, now in list(zip(old, self._new.positions, strict=False))[self._by_position :]:
            # `f(a, b)` with the new parameter b second was written for the new signature.
            require(was in self._written and syntax.last_name(self._written[was]) != now)
        if self._by_position < len(old):
            self._steps.append(f"pass {old[self._by_position]} and what follows by keyword")

    def _pass_on(self, name: str) -> None:
        names, item = self._names_now(name), self._written.get(name)
        if names == (name,) and name in self._old.shape.keywords:
            return self._passed.append(name)
        if item is None:  # It comes from a dictionary or a partial call.
            raise NoSafeRewrite
        if names:
            self._keywords[item] = names[0]
            self._passed += names
            require(len(names) == 1 or unneeded.has_no_effect(value_of(item)))
            self._added |= dict.fromkeys(names[1:], self._editor.text_of(value_of(item)))
            self._steps += [f"pass {name} as {names[0]}"] * (names[0] != name)
            return None
        if name == "tensor_format" and syntax.last_name(value_of(item)) in _SEQUENCE_AXIS:
            self._added["seq_dim"] = _SEQUENCE_AXIS[syntax.last_name(value_of(item))]
            self._passed.append("seq_dim")
        else:
            values = {parameter: value_of(x) for parameter, x in self._written.items()}
            require(unneeded.can_go(self._editor.names, self._old, name, values))
        self._removed.append(item)
        self._editor.replaced_names |= syntax.mentioned(item)
        return self._steps.append(f"remove {name}")

    def _add_what_is_missing(self) -> None:
        """Required arguments. For another function, also the old defaults where they differ."""
        given = {
            *self._new.positions[: self._by_position],
            *self._passed,
            *self._old.shape.declared,
        }
        is_other = facts.short_name(self._key) != facts.short_name(self._old.key)
        require(not (is_other and self._old.shape.has_hidden_arguments))
        positions = self._written.get("segment_pos")
        has_positions = positions and not self._editor.names.may_be_none(value_of(positions))
        for name, default in self._new.defaults.items():
            before = self._old.defaults.get(name)
            is_needed = default is None or (is_other and before not in (None, default))
            if is_needed and name not in given and not self._old.shape.has_hidden_arguments:
                code = before or value_as_before(self._key, name)
                if code is None or (name in unneeded.DESCRIPTOR_FLAGS and not has_positions):
                    raise NoSafeRewrite
                self._added[name] = value_text(
                    self._editor, self._release, self._key, code, self.call
                )
                self._passed.append(name)

    def _prefer_positions(self) -> None:
        """A renamed parameter that kept its place can be passed by position on both releases."""
        old = self._old
        if self._removed or self._by_position != old.shape.by_position or old.key != self._key:
            return
        leading = []
        places = zip(old.signature.positions, self._new.positions, strict=False)
        for item, (was, now) in zip(
            self.call.keywords, list(places)[self._by_position :], strict=False
        ):
            if item.arg != was or self._names_now(was) != (now,):
                return
            leading.append((item, now))
            if self._keywords and self._keywords.keys() <= {item for item, _ in leading}:
                self._keywords = {item: "" for item, _ in leading}
                self._passed = [x for x in self._passed if x not in {now for _, now in leading}]
                self._by_position += len(leading)
                self._steps = [f"pass {was} by position"]
                return
