"""A pytest plugin for TransformerEngine's tests: it draws a sample, and records how each ends.

The tests also use parts of TransformerEngine that are private or have nothing to do with attention.
Those get stand-ins, with or without the patch, or no case would run on another release.
"""

import ast
import contextlib
import inspect
import json
import random
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

_TE = "transformer_engine.jax"
_outcomes = {}


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, required=True)
    parser.addoption("--outcomes", type=Path, required=True)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    te = import_module(_TE)
    native = sys.modules.get("transformer_engine_jax")
    native = native or sys.modules["transformer_engine.transformer_engine_jax"]
    sys.modules["transformer_engine_jax"] = native
    sys.modules["transformer_engine.transformer_engine_jax"] = native
    for name in "fp8", "quantize", "quantize.helper":
        _where_missing(f"{_TE}.{name}", DType=native.DType)
    _where_missing(
        f"{_TE}.version_utils",
        TRITON_EXTENSION_MIN_JAX_VERSION="",
        is_triton_extension_supported=lambda: False,
    )
    _where_missing("jax.experimental.pjit", pjit=None, _UNSPECIFIED=None)  # No case uses these.
    vars(te).setdefault("autocast", te.fp8_autocast)
    _give_tpsp_resource(te.sharding.MeshResource)


def _where_missing(name, **members):
    with contextlib.suppress(ImportError):
        import_module(name)
    module = sys.modules.setdefault(name, ModuleType(name))
    for member, value in members.items():
        vars(module).setdefault(member, value)


def _give_tpsp_resource(resource):
    if not hasattr(resource, "tpsp_resource"):
        original, resource.tpsp_resource = resource.__init__, None
        resource.__init__ = lambda *args, tpsp_resource=None, **kwargs: original(*args, **kwargs)


def _helper(installed, attention):
    """A test asks this private class whether to skip. The installed one answers, as far as it
    understands the question."""
    tree = ast.parse(Path("../../source/jax/cpp_extensions/attention.py").read_bytes())
    (own,) = (node for node in tree.body if getattr(node, "name", "") == "FusedAttnHelper")
    fields = [node.target.id for node in own.body if isinstance(node, ast.AnnAssign)]
    parameters = inspect.signature(installed).parameters
    kinds = dict(
        qkv_layout=attention.QKVLayout,
        attn_bias_type=attention.AttnBiasType,
        attn_mask_type=attention.AttnMaskType,
    )

    class Helper:
        is_non_deterministic_allowed = installed.is_non_deterministic_allowed

        def __init__(self, *values):
            given = dict(zip(fields, values, strict=False))
            size = given.get("head_dim") or given["head_dim_qk"]
            self.question = dict(is_training=True, batch_size=2, max_segments_per_seq=3)
            self.question |= dict.fromkeys(("head_dim", "head_dim_qk", "head_dim_v"), size) | given
            if "softmax_type" in parameters and "softmax_type" not in given:
                self.question["softmax_type"] = attention.AttnSoftmaxType.VANILLA_SOFTMAX
            for name, kind in kinds.items():
                member = given[name] if type(given[name]) is kind else kind(given[name])
                takes_native = "NVTE_" in str(parameters[name].annotation)
                self.question[name] = member.value if takes_native else member
                if name == "attn_mask_type":
                    self.question["bottom_right_diagonal"] = "BOTTOM" in member.name
                if name == "attn_bias_type" and member.name != "NO_BIAS":
                    sizes = 1, given["q_num_heads"], given["q_max_seqlen"], given["kv_max_seqlen"]
                    names = "bias_batch", "bias_heads", "bias_seqlen_q", "bias_seqlen_kv"
                    self.question |= zip(names, sizes, strict=True)

        def get_fused_attn_backend(self):
            asked = {name: x for name, x in self.question.items() if name in parameters}
            answer = installed(**asked).get_fused_attn_backend()
            return answer[0] if isinstance(answer, tuple) else answer

    return Helper


def pytest_collection_modifyitems(items):
    te = import_module(_TE)
    for module in {item.module for item in items}:
        module.FusedAttnHelper = _helper(te.cpp_extensions.FusedAttnHelper, te.attention)
    items.sort(key=lambda item: item.nodeid)
    random.Random(0).shuffle(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed or (report.passed and call.when == "call"):
        cause = report.failed and " ".join(call.excinfo.exconly().split())
        _outcomes[item.name] = cause or None
        item.config.getoption("--outcomes").write_text(json.dumps(_outcomes))
        if len(_outcomes) == item.config.getoption("--sample"):
            item.session.shouldstop = "the sample is complete"
    return report
