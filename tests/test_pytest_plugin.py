"""The pytest plugin, in runs of pytest inside this one."""

import sys
import textwrap
import warnings

import pytest

from harness.environment import current

# A stand-in that warns from a module of the right name, under a frame of a framework.
STAND_IN = """
import warnings

def inside(package, body):
    variables = {"__name__": package, "warnings": warnings}
    exec(compile(f"def f(*a): {body}", package, "exec"), variables)
    return variables["f"]

warn = inside("transformer_engine.jax.flax", "warnings.warn(*a)")
apply = inside("flax.linen", "a[0](*a[1:])")
"""


@pytest.fixture
def run(tmp_path, capsys):
    def run(code, *options, start=STAND_IN):
        path = tmp_path / "test_user.py"
        path.write_text(textwrap.dedent(code).lstrip() + start)
        fixed = "-p", "te_compat.pytest_plugin", "-p", "no:cacheprovider", "--import-mode=importlib"
        with warnings.catch_warnings():
            warnings.resetwarnings()
            before = warnings.warn
            status = pytest.main([str(path), f"--rootdir={tmp_path}", "-qs", *fixed, *options])
            assert warnings.warn is before
        sys.modules.pop("test_user", None)
        return status, capsys.readouterr().out

    return run


@pytest.mark.thorough
def test_every_category_is_listed_at_the_users_line_whatever_the_filters(run):
    code = """
    def test():
        for _ in range(2):
            apply(warn, "old\\nname", DeprecationWarning)
        warn(RuntimeWarning("odd"))
        warnings.warn("the user's own")
    """
    status, printed = run(code, "-Wignore")
    assert status == 0 and "user's own" not in printed
    assert "test_user.py:3: DeprecationWarning: old name (2 times)\n" in printed
    assert "test_user.py:4: RuntimeWarning: odd\n" in printed


@pytest.mark.thorough
def test_warnings_still_behave_as_before(run):
    code = """
    import pytest
    def test():
        with pytest.warns(UserWarning) as caught:
            warnings.warn("here")
            apply(warn, "one up", None, 2)
        assert [x.filename for x in caught] == [__file__, "flax.linen"]
        with pytest.raises(UserWarning):
            warn("an error")
    """
    assert run(code, "-Werror")[0] == 0


@pytest.mark.parametrize(("options", "status"), [([], 0), (["--te-fail-on-unfused"], 1)])
@pytest.mark.thorough
def test_a_fallback_fails_its_test_only_if_asked(run, options, status):
    code = """
    def test_slow(): warn("Falling back to the unfused attention backend")
    def test_fast(): warn("Using unfused JAX softmax")
    """
    got, printed = run(code, "-Wignore", *options)
    assert got == status and ("1 failed, 1 passed" in printed) == bool(status)


@pytest.mark.te
def test_the_real_layer_on_float32_falls_back_with_or_without_a_warning(run, monkeypatch):
    monkeypatch.delenv("NVTE_FUSED_ATTN", raising=False)
    code = """
    def test_by_accident():
        import jax
        from harness import raw_te
        x = jax.ShapeDtypeStruct((1, 8, 1, 8), "float32")
        layer = raw_te.module("flax").DotProductAttention(8, 1, 1, transpose_batch_sequence=False)
        with raw_te.guard():
            jax.eval_shape(layer.apply, {}, x, x, x)

    def test_on_purpose(monkeypatch):
        monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
        test_by_accident()
    """
    status, printed = run(code, "-Wignore", "--te-fail-on-unfused", start="")
    how = "Ran unfused attention" if current.before("2.10") else "UserWarning"
    assert status == 1 and "1 failed, 1 passed" in printed
    assert "::test_by_accident" in printed and f"test_user.py:7: {how}" in printed
