"""What holds for a whole program: its guard, its variables, and whether it still uses TE."""

import pytest

from te_compat._src.audit.api.releases import describe
from te_compat._src.audit.run import audit
from tests.audit.helpers import flagged, left_alone, report_of, unchecked, write

MODEL = """
from transformer_engine.jax.flax import DotProductAttention
def run(q):
    return DotProductAttention(64, 4, dtype=q.dtype, transpose_batch_sequence=False)(q, q, q)
"""
PLAIN = "from package import model\nif __name__ == '__main__':\n    model.run(x)\n"
GUARDED = """
import transformer_engine.jax as te
from package import model
with te.sharding.global_shard_guard(te.MeshResource()):
    model.run(x)
"""
SETS = "import os\nos.environ['NVTE_FUSED_ATTN'] = '1'\n"


@pytest.fixture
def doubts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def doubts(files, start, end):
        write(
            ".", {"package/__init__.py": "", "package/model.py": MODEL, "train.py": GUARDED} | files
        )
        report = audit(["."], start, end)
        assert not report.findings and not report.errors
        return [message.partition("; but ")[2] for _, message in report.unchecked]

    return doubts


@pytest.mark.parametrize("script", ["generate.py", "package/generate.py", "tool/__main__.py"])
def test_the_guard_of_one_script_does_not_cover_another(doubts, script):
    assert doubts({script: PLAIN}, "2.7", "2.9") == [
        f"it is set in train.py, which may not cover {script}"
    ]


@pytest.mark.parametrize(
    "files",
    [
        {"generate.py": "import train\n" + PLAIN},
        {"tests/test_model.py": PLAIN},
        {"unrelated.py": "if __name__ == '__main__': pass"},
        {"package/helper.py": "from . import model"},
    ],
)
def test_only_scripts_that_lack_the_guard_raise_a_doubt(doubts, files):
    assert doubts(files, "2.7", "2.9") == []


def test_a_files_guard_does_not_cover_its_call_outside_the_block():
    code = MODEL + "with sharding.global_shard_guard(r): run(q)\n"
    left_alone(code, "2.7", "2.9", with_setup=False)
    unchecked(code + "run(q)", "outside its own", "2.7", "2.9", with_setup=False)


@pytest.mark.parametrize(
    ("files", "covers"),
    [
        ({"env.sh": "export NVTE_FUSED_ATTN=1"}, True),
        ({"run.sh": "export NVTE_FUSED_ATTN=1\npython -m train"}, True),
        ({"run.sh": "if a; then b; fi\nNVTE_FUSED_ATTN=1 python ./train.py"}, True),
        ({"package/__init__.py": SETS}, True),
        ({"run.sh": "if [ $NET = x ]; then\n  export NVTE_FUSED_ATTN=1\nfi"}, False),
        ({"run.sh": "[ $NET = x ] && export NVTE_FUSED_ATTN=1"}, False),
        ({"run.sh": "export NVTE_FUSED_ATTN=1\npython other.py"}, False),
        ({"run.sh": "export NVTE_FUSED_ATTN=1\npython3 -u -m tools.other"}, False),
        ({"other.py": SETS}, False),
    ],
)
def test_a_variable_counts_only_where_it_reaches_the_script(doubts, files, covers):
    doubt = f"it is set in {next(iter(files))}, which may not cover train.py"
    assert doubts(files, "2.9", "2.11") == ([] if covers else [doubt])


def test_a_layer_that_is_kept_unfused_does_not_change():
    code = "flax.MultiHeadAttention(64, 8)"
    flagged(code, "layer-dtype-omitted", "2.12.0", "2.11", with_setup=False)
    left_alone(code, "2.11", with_setup=False, others={"run.sh": "export NVTE_FUSED_ATTN=0"})


def test_a_launchers_own_lines_are_judged():
    files = {"run.sh": "# NVTE_JAX_WITH_FFI=0\r\n  export JAX_USE_SHARDY_PARTITIONER=false\r\n"}
    assert flagged("", "gspmd", "2.14.0", others=files).place[2:] == (2, 10)


def test_gspmd_is_no_finding_in_a_project_without_te(tmp_path):
    write(tmp_path, {"a.py": "import jax\njax.config.update('jax_use_shardy_partitioner', False)"})
    assert audit([tmp_path]).exit_status == 0


@pytest.mark.parametrize(
    "code",
    [
        "try: from transformer_engine.jax import praxis\nexcept Exception: praxis = None",
        "import contextlib\nwith contextlib.suppress(ImportError): import transformer_engine.jax.praxis",
        "import importlib.util\nON = importlib.util.find_spec('transformer_engine.jax.praxis')",
        "def load():\n try: import transformer_engine.jax.praxis\n except ImportError: return False",
        # An unrelated version check is no replacement.
        "try: import transformer_engine.jax.praxis\nexcept ImportError: pass\n"
        "if hasattr(te, 'autocast'): te.autocast(mesh_resource=m)",
    ],
)
def test_an_upgrade_that_turns_te_off_is_a_finding(code):
    flagged(code, "silent-fallback", "2.3.0", "2.2")
    assert describe(report_of(code).runs_on) == "1.10.0 to 2.2.0"
    assert not report_of(code, "2.3").findings  # It has been off all along.


def test_a_tree_does_not_run_where_it_only_reaches_its_fallback():
    code = """
    def describe():
        from transformer_engine.jax.attention import SequenceDescriptor
        return SequenceDescriptor.from_seqlens(n)
    try: describe()
    except ImportError: pass
    """
    assert report_of(code).runs_on[0] == "2.1.0"


def test_an_optional_feature_does_not_turn_te_off():
    code = "try: te.autocast\nexcept AttributeError: pass\nte.MeshResource()"
    assert report_of(code).runs_on[0] == "1.10.0"
