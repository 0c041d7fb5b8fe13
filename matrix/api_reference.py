"""Writes docs/api.md from the docstrings of the public names."""

import dataclasses
import inspect
import re
import textwrap

import te_compat
import te_compat.flax
import te_compat.testing
from matrix import ROOT
from te_compat import errors

PAGE = ROOT / "docs" / "api.md"
WIDTH = 100
FIRST = "fused_attention", "to_segment_ids", "check_segments", "segment_descriptor"
INTRODUCTION = """\
<!-- `nox -s docs` writes this page from the docstrings. -->
# API reference

Everything on this page is public, and keeps working in later versions. So do the command line with
its JSON ([audit](audit.md), [doctor](doctor.md), [run](testing.md#te-compat-run)),
[the patch](patch.md) and the [pytest options](testing.md#pytest).
[Attention](attention.md) explains the rules and the terms."""

_SECTION = re.compile(r"([A-Z][\w ]*):\n((?: {4}.*\n?)+)")
_HEADINGS = {"Args": "Arguments", "Attributes": "Fields"}


def render():
    ours = [name for name in te_compat.__all__ if name not in vars(errors)]
    _title, privacy, _heading, *variables, _for_pytest = markdown(te_compat.__doc__)
    blocks = [INTRODUCTION, privacy]
    for name in dict.fromkeys([*FIRST, *ours]):
        blocks += entry("##", name, getattr(te_compat, name))
    for module in te_compat.flax, te_compat.testing:
        blocks += [f"## `{module.__name__}`", *markdown(module.__doc__)]
        for name in module.__all__:
            if callable(value := getattr(module, name)):  # The module describes its constants.
                blocks += entry("###", name, value)
    kinds = [getattr(errors, name) for name in te_compat.__all__ if name not in ours]
    blocks += ["## Errors", *markdown(errors.__doc__), "\n".join(map(_error, kinds))]
    return "\n\n".join([*blocks, "## Environment variables and logging", *variables]) + "\n"


def entry(level, name, value):
    blocks = [f"{level} `{name}`", signature(name, value), *markdown(value.__doc__)]
    if inspect.isclass(value):
        for method, function in vars(value).items():
            if inspect.isfunction(function) and (method == "__call__" or method[0] != "_"):
                blocks += [signature(f"{name}.{method}", function), *markdown(function.__doc__)]
    elif dataclasses.is_dataclass(result := inspect.signature(value).return_annotation):
        blocks += markdown(result.__doc__)[1:]
    return blocks


def signature(name, function):
    """Without the types, which the text gives with their shapes, or what Python and flax add."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "parent", "name")
    ]
    return f"```python\n{_filled(f'{name}{inspect.Signature(parameters)}', '    ')}\n```"


def markdown(docstring):
    """The paragraphs of a docstring in Google's style. A section of named entries is a list."""
    blocks = []
    for paragraph in inspect.cleandoc(docstring).replace("``", "`").split("\n\n"):
        if not (section := _SECTION.fullmatch(paragraph)):
            blocks.append(_filled(paragraph))
            continue
        heading, body = _HEADINGS.get(section[1], section[1]), textwrap.dedent(section[2])
        if heading == "Returns":
            blocks.append(_filled(f"**Returns:** {body}"))
            continue
        entries = (text.split(": ", 1) for text in re.split(r"\n(?=\S)", body))
        items = (f"- `{names.replace(', ', '`, `')}`: {text}" for names, text in entries)
        blocks += [f"**{heading}**", "\n".join(_filled(item, "  ") for item in items)]
    return blocks


def _error(kind):
    bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
    return _filled(f"- **`{kind.__name__}`** ({bases}): {' '.join(markdown(kind.__doc__))}", "  ")


def _filled(text, indent=""):
    options = dict(subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return textwrap.fill(" ".join(text.split()), WIDTH, **options)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
