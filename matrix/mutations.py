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
             "[side.number for side in runs], [side.documents", "[side.ids.values for side in runs], [side.documents", "2.13.0", "te_reads_it_right"),
    Mutation("negative ids are padding", "segments/ids.py",
             "padding = negative | (values", "padding = (values", "2.13.0", "padded-with"),
    Mutation("reordered rows keep their ids", "segments/numbering.py",
             "(side.documents == ids) | in_order(side, at)", "side.documents >= 0", "2.13.0", "test_descriptor and striped"),
    Mutation("the flags of 2.12", "te/bindings.py",
             "        is_thd=packed,\n", "", "2.12.0", "own_class"),
    Mutation("positions are always passed", "te/bindings.py",
             "segment_pos=positions,", "segment_pos=None,", "2.14.0", "own_class"),
    Mutation("an offset for each positive length", "te/bindings.py",
             "jnp.where(length > 0, start, -1)", "start", "2.13.0", "te-plain"),
    Mutation("a spare offset", "te/bindings.py",
             "((0, 0), (0, 1)), constant", "((0, 0), (0, 0)), constant", "2.13.0", "te-plain"),
    Mutation("native enums up to 2.1", "te/bindings.py",
             "if _takes_native_enums():", "if False:", "2.1.0", "te-plain"),
    Mutation("bad rows are emptied", "segments/spans.py",
             "spans.only(~bad[:, None])", "spans.only(bad[:, None] | True)", "2.13.0", "descriptor_of_offsets"),
    Mutation("bad rows are marked", "te/shard.py",
             "if inputs.bad_tokens is not None:", "if False:", "2.13.0", "bad_row_raises"),
    Mutation("bad rows are marked above a polyfill", "dispatch/bad_rows.py",
             "    if marks_bad_rows:", "    if True:", "2.13.0", "packed_input_runs_unpacked"),
    Mutation("bad rows are marked in merged parts", "te/merging.py",
             "if inputs.bad_tokens is not None:", "if False:", "2.13.0", "descriptors_and_bad_rows"),
    Mutation("a descriptor remembers its bad rows", "segments/numbering.py",
             "if not on_host(good):", "if False:", "2.13.0", "marked_through"),
    Mutation("a descriptor of TE's takes pad_id", "segments/sources.py",
             "0 if layout else pad_id", "0", "2.13.0", "ids-from-0"),
    Mutation("positions may count from 1", "segments/positions.py",
             "any(axis=1), 0, 1)", "any(axis=1), 0, 0)", "2.13.0", "positions-from-1"),
    Mutation("unpaired documents are dropped", "segments/spans.py",
             "keep & (self.q_length > 0) & (self.kv_length > 0)", "keep", "2.13.0", "te-cross"),
    Mutation("queries without keys are dropped", "mask.py",
             "if band.aligned or reach is None:", "if True:", "2.13.0", "without_keys"),
    Mutation("a right bound of 0 is causal", "te/kernel_call.py",
             '["CAUSAL"] * self.band.causal', "[]", "2.10.0", "left-unbounded"),
    Mutation("unpacked padding is zeroed", "te/shard.py",
             "[..., None, None], array, 0)", "[..., None, None], array, array)", "2.13.0", "whatever_the_kernel_leaves"),
    Mutation("a scale of 0 moves into the query", "te/polyfills/positive_scale.py",
             "call.options.scale > 0", "call.options.scale >= 0", "2.13.0", "masking_bias"),
    Mutation("a negative scale moves into the query", "te/polyfills/positive_scale.py",
             "call.options.scale > 0", "call.options.scale != 0", "2.21.0", "negative_scale"),
    Mutation("a bias gets all heads", "te/differentiation.py",
             "bias.shape[1] if call.bias_is_mask else call.heads", "bias.shape[1]", "2.10.0", "te-bias"),
    Mutation("a bias for each row becomes heads", "te/kernel_call.py",
             "len(bias) > 1 and", "len(bias) < 0 and", "2.10.0", "bias-for-each-row"),
    Mutation("a wide bias is centred", "te/polyfills/centred_bias.py",
             "(call.bias_dtype == call.dtype) & (jnp", "(jnp", "2.13.0", "alibi_in_float32"),
    Mutation("a huge bias is centred", "te/polyfills/centred_bias.py",
             "_EXACT_FROM = 256", "_EXACT_FROM = jnp.inf", "2.13.0", "a_huge_bias"),
    Mutation("x64 is off", "te/bindings.py",
             "        stack.enter_context(versions.enable_x64(False))\n", "", "2.13.0", "x64"),
    Mutation("the guard is not asked", "te/bindings.py",
             '"te_compat_unused"', '""', "2.10.0", "te-plain"),
    Mutation("`with mesh` is hidden", "te/bindings.py",
             'if loading.module("sharding").get_all_mesh_axes():', "if False:", "2.13.0", "ignore_the_guard"),
    Mutation("`set_mesh` is hidden", "te/bindings.py",
             "        stack.enter_context(meshes.no_abstract_mesh())\n", "", "2.21.0", "sees_no_mesh", on_newest_jax=True),
    Mutation("`set_mesh` is hidden from a shard's sums", "jax_ext/partitioning.py",
             "meshes.no_abstract_mesh(), standard_flags()", "standard_flags()", "2.21.0", "summed_over_explicit", on_newest_jax=True),
    Mutation("a shard_map over some axes is completed", "dispatch/running.py",
             "if remaining and (", "if False and (", "2.21.0", "some_axes", on_newest_jax=True),
    Mutation("JAX's strict flags are lifted", "jax_ext/flags.py",
             '        jax.numpy_rank_promotion("allow"),\n', "", "2.21.0", "flags_change_nothing", on_newest_jax=True),
    Mutation("sinks set off no warning", "te/bindings.py",
             '[("te_compat", None)]', "[]", "2.13.0", "unpacked-sinks"),
    Mutation("the sinks' gradient is ours", "te/sinks.py",
             "jnp.exp(sinks - lse)", "jnp.exp(-lse)", "2.13.0", "unpacked-sinks"),
    Mutation("merged sinks enter the log-sum-exp", "te/sinks.py",
             "jnp.logaddexp(lse, sinks)", "lse", "2.9.0", "packed-sinks"),
    Mutation("operands follow the query", "jax_ext/batching.py",
             "partitioned(on_shard, arrays)", "on_shard.function(arrays, ())", "2.13.0", "sharded_unlike"),
    Mutation("shared gradients are summed", "jax_ext/partitioning.py",
             "if over else part", "if False else part", "2.13.0", "ignore_the_guard"),
    Mutation("explicit axes go to the compiler", "jax_ext/meshes.py",
             "    if mesh is None:\n", "    if True:\n", "2.21.0", "explicit_axes", on_newest_jax=True),
    Mutation("so do those of the mesh in context", "jax_ext/meshes.py",
             "if arrays and _get_abstract_mesh is not None:", "if False:", "2.13.0", "no_operand_is_on"),
    Mutation("operands vary alike in shard_map", "jax_ext/meshes.py",
             "        if not missing:", "        if True:", "2.21.0", "test_shard_map", on_newest_jax=True),
    Mutation("vmap keeps shared arrays apart", "te/differentiation.py",
             "not (shares_arrays or tied_to_shard)", "not tied_to_shard", "2.13.0", "own_bias_gradient"),
    Mutation("shards get their own seeds", "te/differentiation.py",
             "jax.random.bits(root, (call.batch, call.heads, 2), jnp.uint32)", "jnp.broadcast_to(seed, (call.batch, call.heads, 2))", "2.13.0", "different_dropout"),
    Mutation("remat keeps the dropout mask", "te/differentiation.py",
             "always_save=options.dropout_rate > 0", "always_save=False", "2.13.0", "typed-packed-remat"),
    Mutation("so does remat3", "jax_ext/remat.py",
             "rules[primitive] = _split_for_remat3", "pass", "2.21.0", "under_remat3", on_newest_jax=True),
    Mutation("passes on other shards give NaN", "te/shard.py",
             "lse, jnp.nan)", "lse, lse)", "1.12.0", "other_shards"),
    Mutation("unmasked queries are avoided on 2.9", "te/known_faults.py",
             '">=2.9.0.dev0,!=2.10.0,<=2.11.0rc99"', '"<1"', "2.9.0", "te-unpacked-sinks"),
    Mutation("unmasked keys are avoided up to cuDNN 9.15.0", "te/known_faults.py",
             '"<=9.15.0"', '"<1"', "2.13.0", "freed-lengths"),
    Mutation("192 unmasked keys are avoided", "te/known_faults.py",
             "% 128 == 64", "% 128 < 0", "2.13.0", "low_logits"),
    Mutation("statistics by slot are avoided on sm80 and sm120", "te/known_faults.py",
             "(*range(80, 90), *range(120, 130))", "()", "2.21.0", "statistics_by_slot", on_newest_jax=True),
    Mutation("bottom-right is avoided on 2.1", "te/known_faults.py",
             '"<=2.2.0rc99"', '"<1"', "2.1.0", "bottom-right-window"),
    Mutation("the backward pass of 2.17 is refused", "te/known_faults.py",
             '"<9.22"', '"<1"', "2.17.1", "cudnn_9_19"),
    Mutation("packed input is avoided before cuDNN 9.3", "te/known_faults.py",
             '"<9.3"', '"<1"', "2.10.0", "unused_slot"),
    Mutation("packed sinks are merged before cuDNN 9.18", "te/known_faults.py",
             "call.packed and call.has_sinks", "False", "2.13.0", "one_cudnn and packed-sinks"),
    Mutation("long windows are avoided on cuDNN 9.14.0", "te/known_faults.py",
             '"==9.14.0"', '"<1"', "2.9.0", "long-window"),
    Mutation("packed heads over 128 are avoided before cuDNN 9.18", "te/known_faults.py",
             "and max(call.qk_dim, call.v_dim) > 128", "and False", "2.13.0", "packed-256"),
    Mutation("a single query is avoided on Blackwell", "te/known_faults.py",
             "range(100, 120)", "()", "2.21.0", "decoding_is_right", on_newest_jax=True),
    Mutation("a cache is avoided on sm89 and sm120", "te/known_faults.py",
             "gpus=(89, 120)", "gpus=()", "2.21.0", "decoding_is_right", on_newest_jax=True),
    Mutation("a single unmasked query is avoided", "te/known_faults.py",
             "not call.band.causal and call.q_length == 1", "False", "2.13.0", "single_unmasked"),
    Mutation("a slot is emptied on both sides", "segments/spans.py",
             "kv_length=xp.where(keep, self.kv_length, 0)", "kv_length=self.kv_length", "2.13.0", "keys_without_queries_get_zero"),
    Mutation("determinism is refused before sm90", "te/known_faults.py",
             "range(90)", "()", "2.21.0", "refusal_for_determinism", on_newest_jax=True),
    Mutation("quadratic determinism is avoided", "te/known_faults.py",
             "> 2**36", "< 0", "2.21.0", "no_terabytes", on_newest_jax=True),
    Mutation("CK's quadratic scratch memory is avoided", "te/capabilities.py",
             "own > 4 * least", "False", "2.21.0", "scratch_memory_is_quadratic", on_newest_jax=True),
    Mutation("large launches are cut", "te/known_faults.py",
             "2**16 - 512", "2**30", "2.21.0", "64_rows", on_newest_jax=True),
    Mutation("each piece has its own random state", "te/pieces.py",
             "outputs.rng_state[at]", "outputs.rng_state[0]", "2.21.0", "each_piece", on_newest_jax=True),
    Mutation("a window is closed for AMD's gate", "te/polyfills/__init__.py",
             "    closed_window.POLYFILL,\n", "", "2.13.0", "gate_raises"),
    Mutation("trials are left out of kernel_calls", "testing/kernel.py",
             "thread.is_current()", "False", "2.13.0", "sound_kernel"),
    Mutation("trials ignore the process's settings", "te/trials/running.py",
             "        jax.debug_infs(False),\n", "", "2.21.0", "whole_process", on_newest_jax=True),
    Mutation("CK's faults are avoided", "te/known_faults.py",
             "machine.installation.backend == self.backend", 'self.backend != "rocm"', "2.13.0", "faults_of_ck"),
    Mutation("sinks are not dropped before 2.10", "te/bindings.py",
             '(call.has_sinks and not _takes("softmax_offset"))', "False", "2.9.0", "unpacked-sinks"),
    Mutation("a window is not dropped before 1.12", "te/bindings.py",
             '(call.window and not _takes("window_size"))', "False", "1.11.0", "unpacked-window"),
    Mutation("a ring step starts on the diagonal", "context_parallel/steps.py",
             "kv_start + (source > rank)", "kv_start", "2.13.0", "two_devices"),
    Mutation("a ring step has its own window", "context_parallel/steps.py",
             "(left - hops) // ranks", "left // ranks", "2.13.0", "sixty and ring-4-striped"),
    Mutation("statistics outside a step's spans are dropped", "te/merging.py",
             "outputs.lse, _NO_KEYS))", "outputs.lse, outputs.lse))", "2.1.0", "two_devices"),
    Mutation("key gradients go home", "context_parallel/ring.py",
             "gradients, -len(later), over)", "gradients, 0, over)", "2.13.0", "two_devices"),
    Mutation("statistics by slot are not read by token", "te/capabilities.py",
             "return shape[-1] == 1", "return True", "1.12.0", "two_devices"),
    Mutation("the tokens are sharded", "context_parallel/sharding.py",
             "    if mesh is None or meshes", "    if True or meshes", "2.13.0", "mesh_in_context"),
    Mutation("another order is a bad row", "segments/positions.py",
             "jumps.any(axis=1) | reordered(runs, positions, repeats).rows", "repeats & False", "2.13.0", "descriptors_and_bad_rows"),
    Mutation("no scatter depends on the order of its updates", "segments/arrays.py",
             ", unique_indices=True", "", "2.13.0", "rewritten"),
    Mutation("no scatter is split over uneven shards", "segments/arrays.py",
             ".at[at].set(row", ".at[at].max(row", "2.13.0", "unevenly_sharded"),
    Mutation("the tokens that get NaN are distinct", "te/shard.py",
             ", unique_indices=True", "", "2.13.0", "rewritten"),
    Mutation("a dense mask is checked", "layers/mask_documents.py",
             "differs.any(axis=(1, 2)) | scattered", "scattered", "2.13.0", "read_from_a_mask"),
    Mutation("NNX does not unbind is_causal", "layers/attention_fn.py",
             ' or options.get("is_causal", False)', "", "2.13.0", "either_way_of_binding"),
    Mutation("a leading 0 is in doubt", "segments/runs.py",
             "*[from_zero] * self.ids.doubts_zero", "", "2.13.0", "bad_row_raises"),
    Mutation("a traced hole is a bad row", "segments/sources.py",
             "faults.insert(0, holes.fault_from_extents(q, *extents))", "",
             "2.13.0", "a_traced_hole"),
    Mutation("a descriptor raises in TE", "descriptor.py",
             "if is_traced(found.bad_rows):", "if False:", "2.13.0", "raises_in_te_at_run_time"),
    Mutation("the log-sum-exp has a gradient", "te/differentiation.py",
             "if isinstance(cotangent, jax.custom_derivatives.SymbolicZero):", "if True:", "2.13.0", "a_z_loss"),
    Mutation("NaN in unpacked padding is zeroed", "te/shard.py",
             "jnp.isnan(outputs.output).any()", "False", "2.13.0", "nan_past_the_lengths"),
    Mutation("a mask's diagonal is its row's", "layers/dense_masks.py",
             "if bottom_right and right is not None", "if False", "2.13.0", "moves_no_diagonal"),
    Mutation("mapped masks take one route", "layers/dense_masks.py",
             "control_flow.max_over_examples(flags)", "flags.any()", "2.13.0", "different_routes"),
    Mutation("remat does not split the scan of xla", "xla/passes.py",
             "results = attend(blocks, options)", "results = _forward(blocks, options)", "2.13.0", "remat_around_context"),
    Mutation("a scan is shown its explicit axes", "dispatch/running.py",
             "if axes and not parallel:", "if False:", "2.13.0", "scan_under_explicit_axes"),
    Mutation("a window goes on in the prefix", "mask.py",
             "first - (branch - prefix_stop)", "first", "2.13.0", "rules_by_example"),
    Mutation("a block outreaches the window", "te/polyfills/blocks_and_branches.py",
             "seen = call.band.left + 1", "seen = call.q_length", "2.13.0", "te-blocks-with-a-window"),
    Mutation("a flipped row's slots are flipped", "te/polyfills/blocks_and_branches.py",
             "length - kv_start - size, size)", "kv_start, size)", "2.10.0", "te-blocks"),
    Mutation("each part keeps its dropout mask", "te/merging.py",
             "jnp.split(joined[0, 0], ends[:-1])", "jnp.split(joined[0, 0], ends[:-1])[::-1]", "2.21.0", "linear_memory_take and dropout"),
    Mutation("a view zeroes other documents", "te/parts.py",
             "return self._only_real(self.arrange(array), 0)", "return self.arrange(array)", "2.13.0", "rows_are_halved"),
    Mutation("a window ends across a cut", "te/polyfills/halved_rows.py",
             "most < 2 * half - 1", "most <= half", "2.13.0", "rows_are_halved"),
    Mutation("a bias over keys has three terms", "te/polyfills/key_bias.py",
             "_FACTORS = 2048.0, 1.0, 1.0", "_FACTORS = (1.0,)", "2.13.0", "alibi_keeps_its_precision"),
    Mutation("a head that sees no key gives zero", "te/polyfills/key_bias.py",
             "_ALL_WEIGHT = 1e30", "_ALL_WEIGHT = -1e30", "2.13.0", "keys_are_all_hidden"),
    Mutation("wide gaps in a bias are narrowed", "te/levels.py",
             "_PRECISE = 2.0**13", "_PRECISE = jnp.inf", "2.13.0", "huge_bias_on_all_keys"),
    Mutation("a gap outweighs the logits", "te/levels.py",
             "logit_spread() + _NO_WEIGHT", "0.0", "2.13.0", "huge_bias_on_all_keys"),
    Mutation("a mask with holes leaves the pieces", "te/polyfills/decoding.py",
             "is_beyond & (first < ranges.stop)", "is_beyond & False", "2.13.0", "every_spelling and holes"),
    Mutation("lengths move no diagonal", "dispatch/masks.py",
             "band.causal and lengths.key is None", "band.causal", "2.13.0", "cut_queries_and_keys"),
    Mutation("NaN in a cache is contained", "xla/decoding.py",
             "~jnp.isfinite(sums.weighted)", "sums.total < 0", "2.13.0", "every_spelling and holes"),
    Mutation("a transposed move has the standard flags", "jax_ext/linear.py",
             "    @standard_flags()\n    def backward", "    def backward", "2.13.0", "packed_input_runs_unpacked"),
)
# fmt: on


def passes_unmutated(mutation):
    """Whether the mutation's tests exist and pass. Otherwise their failure would show nothing."""
    return _test(mutation, ROOT) == 0


def is_caught(mutation):
    """Run the mutation's tests on a changed copy of the project."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("te_compat", "tests", "harness", "matrix", "examples", "benchmarks", "docs"):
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
