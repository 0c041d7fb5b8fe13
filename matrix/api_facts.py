"""What one wheel's JAX side and its FP8 recipes offer, read without running its source.

The keys and fields are those that `te_compat._src.audit.api.facts` describes.
"""

import ast
import re

_ENUMS = {"Enum", "IntEnum"}
_BARE_BASES = {"ABC", "object"}
_WRAPPERS = {"deprecate_wrapper", "DeprecatedEnum"}
_PROPERTIES = {"property", "cached_property", "setter"}
_READS_VARIABLE = re.compile(r'(?:getenv|environ\.get)\(\s*"(NVTE_\w+)"(?:, "(\d+)")?')
_NAMES_SUCCESSOR = re.compile(r"\b(?:[Uu]ses?|renamed to) (?:\{__class__\}\.)?(\w+)")
_IMPORTS_PYDANTIC = "from pydantic.dataclasses import dataclass"


def read(folder):
    """The facts of the wheel unpacked in `folder`, by key."""
    return _Wheel(folder / "transformer_engine").facts


class _Wheel:
    def __init__(self, package):
        self.facts, self.names, self.fields, self.paths = {}, {}, {}, {}
        self.pydantic_modules = set()
        for path in [*package.glob("common/recipe/*.py"), *sorted(package.glob("jax/**/*.py"))]:
            parts = path.relative_to(package).with_suffix("").parts
            if parts[-1] != "setup":  # The extension's build script.
                self.paths[".".join(parts).removesuffix(".__init__")] = path
        for module in self.paths:
            self.load(module)

    def load(self, module):
        if module in self.facts:
            return
        self.facts[module], self.names[module] = {"kind": "module"}, set()
        source = self.paths[module].read_text(encoding="utf-8")
        if _IMPORTS_PYDANTIC in source:
            self.pydantic_modules.add(module)
        for node in _unconditional(ast.parse(source).body):
            self.statement(module, node)
        for variable, default in _READS_VARIABLE.findall(source) if module[:3] == "jax" else ():
            self.facts[f"${variable}"] = {"kind": "variable", "default": default}

    def define(self, module, name, fact):
        self.names[module].add(name)
        self.facts[f"{module}:{name}"] = fact

    def statement(self, module, node):
        if isinstance(node, ast.FunctionDef):
            self.define(module, node.name, _function(node, "function"))
        elif isinstance(node, ast.ClassDef):
            self.define(module, node.name, self.describe_class(module, node))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                self.define(module, alias.asname or alias.name.split(".")[0], {"kind": "value"})
        elif isinstance(node, ast.ImportFrom):
            self.import_from(module, node)
        for name in _assigned(node):
            if name == "__all__":
                listed = [x.value for x in ast.walk(node.value) if isinstance(x, ast.Constant)]
                self.facts[module]["all"] = sorted({*self.facts[module].get("all", ()), *listed})
            else:
                self.define(module, name, self.assignment(module, node.value))

    def assignment(self, module, value):
        wrapped = isinstance(value, ast.Call) and _last_name(value.func) in _WRAPPERS
        source = value.args[0] if wrapped else value
        fact = isinstance(source, ast.Name) and self.reference(module, source.id)
        return (fact or {"kind": "value"}) | (
            {"deprecated": {"": _successor(value)}} if wrapped else {}
        )

    def reference(self, module, name):
        """The fact for another name of this object, which points straight at its definition."""
        key = f"{module}:{name}"
        fact = self.facts.get(key)
        if fact is None:
            key = f"{module}.{name}"
            return {"kind": "alias", "of": key} if key in self.paths else None
        return fact if fact["kind"] in ("alias", "value") else {"kind": "alias", "of": key}

    def import_from(self, module, node):
        source = (node.module or "").removeprefix("transformer_engine.")
        if node.level:
            is_package = self.paths[module].name == "__init__.py"
            parents = module.split(".")[: module.count(".") + 1 + is_package - node.level]
            source = ".".join([*parents, *filter(None, [node.module])])
        inside = source in self.paths and (node.level or source != node.module)
        if inside:
            self.load(source)
        for alias in node.names:
            names = [alias.name]
            if alias.name == "*":
                public = [name for name in self.names[source] if not name.startswith("_")]
                names = self.facts[source].get("all", public)
            for name in names:
                fact = inside and self.reference(source, name)
                self.define(module, alias.asname or name, fact or {"kind": "value"})

    def describe_class(self, module, node):
        key = f"{module}:{node.name}"
        references = [self.reference(module, ast.unparse(base)) or {} for base in node.bases]
        bases = [reference["of"] for reference in references if "of" in reference]
        foreign = {
            _last_name(base)
            for base, reference in zip(node.bases, references, strict=True)
            if "of" not in reference
        } - _BARE_BASES
        inherited = [self.facts[base] for base in bases]
        fact = {"kind": "class"}
        if foreign & _ENUMS:
            fact["kind"] = "enum"
        elif "Module" in foreign or any(base["kind"] == "layer" for base in inherited):
            fact["kind"] = "layer"
        elif foreign or any(base.get("open") for base in inherited):
            fact["open"] = True
        if bases:
            fact["bases"] = bases

        methods = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)}
        for name, method in methods.items():
            self.facts[f"{key}.{name}"] = _method(method)
        for statement in node.body:
            is_member = fact["kind"] == "enum" and isinstance(statement, ast.Assign)
            declared = [statement.target.id] if isinstance(statement, ast.AnnAssign) else []
            declared += [statement.name] if isinstance(statement, ast.ClassDef) else []
            for name in declared or _assigned(statement):
                self.facts[f"{key}.{name}"] = {"kind": "member" if is_member else "value"}

        decorators = set(map(_last_name, node.decorator_list))
        self.fields[key] = {k: v for base in bases[::-1] for k, v in self.fields[base].items()}
        if "__init__" in methods:
            return _function(methods["__init__"], "", bound=True) | fact
        if fact["kind"] == "layer" or "dataclass" in decorators or "NamedTuple" in foreign:
            self.fields[key] |= dict(_fields(node, methods.get("__post_init__")))
            fact["parameters"] = list(self.fields[key].values())
            if "dataclass" in decorators and module in self.pydantic_modules:
                fact["ignores_unknown_keywords"] = True
            if fact["kind"] == "layer":
                fact["parameters"] += ["parent=None", "name=None"]
            if "__post_init__" in methods:
                fact |= _deprecations(methods["__post_init__"])
        elif inherited and "parameters" in inherited[0]:
            fact["parameters"] = inherited[0]["parameters"]
        return fact


def _unconditional(body):
    """A module's statements, with those under ``if`` and ``try``. The main path comes last."""
    for node in body:
        if isinstance(node, ast.Try):
            fallbacks = [statement for handler in node.handlers for statement in handler.body]
            yield from _unconditional([*fallbacks, *node.body, *node.orelse])
        elif isinstance(node, ast.If):
            runs = [] if _last_name(node.test) == "TYPE_CHECKING" else node.body
            yield from _unconditional([*node.orelse, *runs])
        else:
            yield node


def _assigned(node):
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or node.value is None:
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = [x for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)]
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _last_name(node):
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _method(node):
    decorators = set(map(_last_name, node.decorator_list))
    if decorators & _PROPERTIES:
        return {"kind": "value"}
    kind = "function" if decorators & {"staticmethod", "classmethod"} else "method"
    return _function(node, kind, bound="staticmethod" not in decorators)


def _function(node, kind, bound=False):
    given = node.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parameters = [_parameter(x.arg, y) for x, y in zip(positional, defaults, strict=True)][bound:]
    if given.vararg or given.kwonlyargs:
        parameters.append("*args" if given.vararg else "*")
    parameters += map(_parameter, (x.arg for x in given.kwonlyargs), given.kw_defaults)
    parameters += ["**kwargs"] * bool(given.kwarg)
    return {"kind": kind, "parameters": parameters} | _deprecations(node)


def _parameter(name, default):
    return name if default is None else f"{name}={ast.unparse(default)}"


def _fields(node, post_init):
    """A dataclass's own fields. Where None stands for a constant, the default is that constant."""
    filled = {}
    for statement in post_init.body if post_init else ():
        if name := isinstance(statement, ast.If) and _compared_to_none(statement.test, ast.Is):
            for inner in statement.body:
                if isinstance(inner, ast.Assign) and isinstance(inner.value, ast.Constant):
                    filled |= {name: inner.value} if _last_name(inner.targets[0]) == name else {}
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and "ClassVar" not in ast.unparse(field.annotation):
            name, default = field.target.id, field.value
            if isinstance(default, ast.Call) and _last_name(default) == "field":
                options = {keyword.arg: keyword.value for keyword in default.keywords}
                if getattr(options.get("init"), "value", True) is False:
                    continue
                factory = options.get("default_factory")
                called = factory and (
                    factory.body if isinstance(factory, ast.Lambda) else ast.Call(factory, [], [])
                )
                default = options.get("default", called)
            if isinstance(default, ast.Constant) and default.value is None:
                default = filled.get(name, default)
            yield name, _parameter(name, default)


def _compared_to_none(test, operator):
    """The name in ``name is None`` or ``self.name is not None``."""
    match test:
        case ast.Compare(left, [op], [ast.Constant(None)]) if isinstance(op, operator):
            return _last_name(left)


def _deprecations(function):
    """Warnings that the function always gives, or gives whenever an argument is set."""
    notices = list(filter(_is_notice, function.body))
    if notices and not any(
        isinstance(node, ast.Return) and node.lineno < notices[0].lineno
        for node in ast.walk(function)
    ):
        return {"deprecated": {"": _successor(notices[0])}}
    parameters = {x.arg for x in function.args.args + function.args.kwonlyargs}
    found = {
        name: _successor(notice)
        for node in function.body
        if isinstance(node, ast.If) and (name := _tested_for_a_value(node.test))
        if name in parameters or function.name == "__post_init__"
        for notice in filter(_is_notice, node.body)
    }
    return {"deprecated": found} if found else {}


def _tested_for_a_value(test):
    """The name in ``name is not None`` or ``name >= 0``."""
    match test:
        case ast.Compare(left, [ast.GtE()], [ast.Constant(0)]):
            return _last_name(left)
    return _compared_to_none(test, ast.IsNot)


def _successor(notice):
    """The name that a warning tells users to move to, or ""."""
    match = _NAMES_SUCCESSOR.search(ast.unparse(notice))
    return match[1] if match else ""


def _is_notice(node):
    call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and node.value
    return call and _last_name(call) == "warn" and "deprecat" in ast.unparse(call).lower()
