"""Takes each workaround out in turn, to show that a test then fails."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from matrix import ROOT, environments
from te_compat._src.testing.releases import BY_VERSION, NEWEST


class Mutation(NamedTuple):
    workaround: str
    file: str
    old: str
    new: str
    release: str
    tests: str
    """Selects the tests that should notice, as pytest's -k does."""
    on_newest_jax: bool = False


# fmt: off
MUTATIONS = (
    Mutation("documents are runs", "segments/numbering.py",
             "[side.number for side in runs], [side.count", "[side.ids.values for side in runs], [side.count",
             "2.13.0", "te_reads_it_right"),
    Mutation("negative ids are padding", "segments/ids.py",
             "padding = negative | (values", "padding = (values", "2.13.0", "padded-with"),
    Mutation("reordered rows keep their ids", "segments/numbering.py",
             "(side.count == ids) | in_order(side, at)", "side.count >= 0", "2.13.0", "striped"),
    Mutation("the flags of 2.12", "te/descriptor.py",
             "        is_thd=packed,\n", "", "2.12.0", "own_class"),
    Mutation("positions are always passed", "te/descriptor.py",
             "segment_pos=positions,", "segment_pos=None,", "2.14.0", "own_class"),
    Mutation("an offset for each positive length", "te/bindings.py",
             "jnp.where(length > 0, start, -1)", "start", "2.13.0", "te-plain"),
    Mutation("a spare offset", "te/bindings.py",
             "((0, 0), (0, 1)), constant", "((0, 0), (0, 0)), constant", "2.13.0", "te-plain"),
    Mutation("native enums up to 2.1", "te/bindings.py",
             "if _takes_native_enums():", "if False:", "2.1.0", "te-plain"),
    Mutation("bad rows are emptied", "segments/spans.py",
             "self.only(~bad[:, None])", "self.only(bad[:, None] | True)", "2.13.0", "descriptor_of_offsets"),
    Mutation("bad rows are marked", "te/shard.py",
             'if "marks" in arrays:', "if False:", "2.13.0", "bad_row_raises"),
    Mutation("unpaired documents are dropped", "segments/spans.py",
             "keep & (self.q_length > 0) & (self.kv_length > 0)", "keep", "2.13.0", "te-cross"),
    Mutation("queries without keys are dropped", "te/attention.py",
             "    if not problem.aligned:\n        spans", "    if False:\n        spans",
             "2.13.0", "without_keys"),
    Mutation("keys are padded to the queries' length", "te/attention.py",
             "max(kv_length, q_length) if uneven else kv_length", "kv_length", "2.13.0", "te-cross-window"),
    Mutation("a right bound of 0 is causal", "te/kernel_call.py",
             '["CAUSAL"] * self.causal', "[]", "2.10.0", "left-unbounded"),
    Mutation("a two-sided window gets a padding mask", "te/attention.py",
             'layout = "padded"  #', 'layout = "full"  #', "2.13.0", "unpacked-two-sided"),
    Mutation("self-attention has one alignment", "arguments/operands.py",
             " and not sides_align", "", "1.10.0", "unpacked-causal"),
    Mutation("unpacked padding is zeroed", "te/shard.py",
             "[..., None, None], array, 0)", "[..., None, None], array, array)",
             "2.13.0", "descriptor_of_lengths"),
    Mutation("a scale of 0 moves into the query", "te/attention.py",
             "if problem.options.scale == 0:", "if False:", "2.13.0", "masking_bias"),
    Mutation("bias is spread over heads", "te/attention.py",
             "len(bias), problem.heads,", "len(bias), bias.shape[1],", "2.10.0", "te-bias"),
    Mutation("a bias for each row becomes heads", "te/shard.py",
             'len(arrays["bias"])) > 1:', 'len(arrays["bias"])) < 0:', "2.10.0", "bias-for-each-row"),
    Mutation("bias is clipped to the dtype", "te/attention.py",
             "jnp.clip(bias, -largest, largest)", "bias", "2.13.0", "masking_bias"),
    Mutation("x64 is off", "te/bindings.py",
             "        stack.enter_context(_jax.enable_x64(False))\n", "", "2.13.0", "x64"),
    Mutation("the guard is not asked", "te/bindings.py",
             '"te_compat_unused"', '""', "2.10.0", "te-plain"),
    Mutation("`with mesh` is hidden", "te/bindings.py",
             'if loading.module("sharding").get_all_mesh_axes():', "if False:", "2.13.0", "ignore_the_guard"),
    Mutation("`set_mesh` is hidden", "te/bindings.py",
             "        stack.enter_context(_jax.no_abstract_mesh())\n", "",
             "2.21.0", "sees_no_mesh", on_newest_jax=True),
    Mutation("`set_mesh` is hidden from the ranks", "jax_ext/partitioning.py",
             "with _jax.no_abstract_mesh():", "if True:", "2.21.0", "explicit_axes", on_newest_jax=True),
    Mutation("sinks set off no warning", "te/bindings.py",
             '[("te_compat", None)]', "[]", "2.13.0", "unpacked-sinks"),
    Mutation("the sinks' gradient is ours", "te/shard.py",
             'jnp.exp(arrays["sinks"][None, None] - stats)', "jnp.exp(-stats)", "2.13.0", "unpacked-sinks"),
    Mutation("operands follow the query", "jax_ext/batching.py",
             "partitioned(function, axes, arrays)", "function(arrays, ())",
             "2.13.0", "sharded_unlike"),
    Mutation("shared gradients are summed", "jax_ext/partitioning.py",
             "if over else part", "if False else part", "2.13.0", "ignore_the_guard"),
    Mutation("explicit axes go to the compiler", "jax_ext/versions.py",
             "    if mesh is None:\n", "    if True:\n", "2.21.0", "explicit_axes", on_newest_jax=True),
    Mutation("so do those of the mesh in context", "jax_ext/versions.py",
             "if arrays and _get_abstract_mesh is not None:", "if False:", "2.13.0", "no_operand_is_on"),
    Mutation("operands vary alike in shard_map", "jax_ext/versions.py",
             "        if not missing:", "        if True:", "2.21.0", "shard_map", on_newest_jax=True),
    Mutation("vmap keeps shared arrays apart", "jax_ext/batching.py",
             "if ACROSS_ROWS & ", "if set() & ", "2.13.0", "own_bias_gradient"),
    Mutation("shards get their own seeds", "te/attention.py",
             "jax.random.bits(root, (problem.batch, problem.heads, 2), jnp.uint32)",
             "jnp.broadcast_to(seed, (problem.batch, problem.heads, 2))", "2.13.0", "different_dropout"),
    Mutation("dropout gets a padding mask on 2.9", "te/attention.py",
             'replace(problem, layout="padded")', "problem", "2.9.0", "raw-unpacked"),
    Mutation("or is refused there", "te/known_faults.py",
             '">=2.9.0.dev0,<=2.10.0rc99"', '"<1"', "2.9.0", "few_queries"),
    Mutation("remat keeps the dropout mask", "te/attention.py",
             "saved(array)", "array", "2.13.0", "typed-packed-remat"),
    Mutation("passes on other shards give NaN", "te/shard.py",
             'inputs["stats"], jnp.nan)', 'inputs["stats"], inputs["stats"])', "1.12.0", "other_shards"),
    Mutation("bottom-right is refused on 2.1", "te/known_faults.py",
             '"<=2.2.0rc99"', '"<1"', "2.1.0", "bottom-right-window"),
    Mutation("the backward pass of 2.17 is refused", "te/known_faults.py",
             "(9, 22)", "(9, 0)", "2.17.1", "cudnn_9_19"),
    Mutation("packed sink gradients are refused", "te/known_faults.py",
             "(9, 26)", "(9, 0)", "2.13.0", "cudnn_9_19"),
    Mutation("packed input is refused before cuDNN 9.3", "te/known_faults.py",
             "(9, 3)", "(9, 0)", "2.13.0", "cudnn_9_3"),
    Mutation("CK's limits are refused", "te/known_faults.py",
             "if installation.backend != self.backend:", 'if self.backend == "rocm":', "2.13.0", "limits_of_ck"),
    Mutation("sinks are not dropped before 2.10", "te/refusals.py",
             '(problem.has_sinks and not kernel.takes("softmax_offset"))', "False", "2.9.0", "unpacked-sinks"),
    Mutation("a window is not dropped before 1.12", "te/refusals.py",
             '(problem.window and not kernel.takes("window_size"))', "False", "1.11.0", "unpacked-window"),
    Mutation("a ring step starts on the diagonal", "te/context/steps.py",
             "kv_start + (source > rank)", "kv_start", "2.13.0", "two_devices"),
    Mutation("a ring step has its own window", "te/context/steps.py",
             "(left - hops) // order.ranks", "left // order.ranks", "2.13.0", "sixty and ring-4-striped"),
    Mutation("statistics outside a step's spans are dropped", "te/context/ranks.py",
             'part["stats"], _NO_KEYS)', 'part["stats"], part["stats"])', "2.1.0", "two_devices"),
    Mutation("key gradients go home", "te/context/ranks.py",
             "gradients, -hops, over)", "gradients, 0, over)", "2.13.0", "two_devices"),
    Mutation("statistics by slot are refused", "te/refusals.py",
             "    if not by_token:", "    if False:", "1.12.0", "two_devices"),
    Mutation("the query's tokens are sharded", "arguments/context.py",
             "    if mesh is None:\n", "    if True:\n", "2.13.0", "mesh_in_context"),
    Mutation("another order is a bad row", "segments/positions.py",
             "jumps.any(axis=1) | reordered(runs, positions, repeats).rows", "repeats & False",
             "2.13.0", "descriptors_and_bad_rows"),
    Mutation("no scatter depends on the order of its updates", "segments/arrays.py",
             ".at[at].max(row", ".at[at].set(row", "2.13.0", "rewritten"),
    Mutation("marks are distinct", "te/shard.py",
             ", unique_indices=True", "", "2.13.0", "rewritten"),
    Mutation("a dense mask is checked", "segments/masks.py",
             "differs.any(axis=(1, 2)) | scattered", "scattered", "2.13.0", "dense_mask"),
)
# fmt: on


def passes_unmutated(mutation):
    """Whether the mutation's tests exist and pass. Otherwise their failure would show nothing."""
    return _test(mutation, ROOT) == 0


def is_caught(mutation):
    """Run the mutation's tests on a changed copy of the project."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("te_compat", "tests", "matrix", "examples", "benchmarks", "docs"):
            shutil.copytree(ROOT / folder, copy / folder)
        shutil.copy(ROOT / "pyproject.toml", copy)
        path = copy / "te_compat" / "_src" / mutation.file
        path.write_text(path.read_text().replace(mutation.old, mutation.new))
        return _test(mutation, copy) == 1  # Tests ran and one failed.


def _test(mutation, project):
    """Run the mutation's tests in that folder, and return pytest's exit status."""
    stack = NEWEST if mutation.on_newest_jax else BY_VERSION[mutation.release].stack
    command = environments.python_for(stack), "-m", "pytest", "-x", "-p", "no:cacheprovider"
    selection = f"--te={mutation.release}", "-k", f"({mutation.tests}) and not xla"
    return subprocess.run([*command, *selection], cwd=project, capture_output=True).returncode
