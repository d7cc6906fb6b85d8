"""`compiled=True`, through real Inductor. The reference is stock on a GPU, and else the eager backend."""

import copy
import functools
import operator

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import compiled_runs
import gems_dropout
import reference
from compiled_runs import assert_like_eager, compiled_on
from fusing import seeded, stock
from gems_dropout.compiled import options, ordering
from gems_dropout.compiled.draws import BITS_FROM, DRAW_BITS, DRAW_STATE
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.reasons import MISMATCH
from gems_dropout.stock import selfcheck
from gems_dropout.stock.probes import kinds_of
from gems_dropout.stock.table import OPS
from helpers import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    ON_GPU,
    THREADS,
    arrangements,
    assert_same,
    generator_at,
    leaf,
    output_of,
    probabilities,
    rng_state,
    saved_by,
    served,
    shapes,
    values,
)

pytestmark = pytest.mark.usefixtures("compiler")
once = pytest.mark.once  # Compiling takes seconds, and only the draw depends on the replayer.


@hypothesis.given(shapes(), st.sampled_from(DTYPES), probabilities, st.booleans(), st.data())
@hypothesis.settings(max_examples=10 if ON_GPU else 40)
def test_the_bits_are_the_references(shape, dtype, p, is_in_two_steps, data):
    input, order = (
        data.draw(arrangements(len(shape))).tensor(shape, dtype),
        data.draw(st.permutations(range(len(shape)))),
    )
    assert_bits_match(input, p, order, is_in_two_steps)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_the_bits_of_a_tensor_of_several_visits(dtype, offset):
    assert_bits_match(values(THREADS * 41 + offset, dtype=dtype)[offset:], 0.3, [0], is_in_two_steps=False)


def assert_bits_match(input, p, order, is_in_two_steps):
    keep, advance = reference.fused_keep(input, 1 - p, reference.Gpu(5, 8, THREADS))
    described = "dropout", 1 - p, input.dtype, input.shape, input.stride(), input.storage_offset(), order, DEVICE, 0
    described += (None,)
    with generator_at(5, 8) as generator:
        bits = BITS_FROM(DRAW_STATE(*described), *described) if is_in_two_steps else DRAW_BITS(*described)
        assert generator.get_offset() == 8 + advance
    unpacked = (bits[:, None] >> torch.arange(8, device=DEVICE) & 1).flatten()[: input.numel()]
    assert_same(unpacked.bool(), keep.permute(order).flatten())


def test_every_op_of_the_family():
    names = [name for name, op in OPS.items() if op.is_composite]

    def family(x):
        results = [getattr(torch, name)(x.clone(), 0.3, True) for name in names]
        functional = F.dropout, F.dropout2d, F.alpha_dropout, F.feature_alpha_dropout
        results += [function(x.clone(), 0.2, True, inplace) for function in functional for inplace in (False, True)]
        return *results, *torch.native_dropout(x, 0.4, True)

    assert assert_like_eager(family, leaf(3, 5, 4, 6)) == dict.fromkeys(names, 2) | {"native_dropout": 1}


@once
def test_the_older_pair():
    def pair(x):
        output, mask = torch._fused_dropout(x, 0.7)
        return output, torch._masked_scale(x, mask, 1.5)

    assert assert_like_eager(pair, values(64), tolerance=0)["_fused_dropout"] == 1


@once
def test_the_edges_draw_nothing():
    def edges(x):
        return F.dropout(x, 0.0) + 1, F.dropout(x, 0.5, False) + 1, F.dropout(x, 1.0), F.dropout(x[:0]), F.dropout(x[0])

    assert assert_like_eager(edges, leaf(9)) == {"dropout": 1}


@once
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_layout_inside_the_graph_or_at_its_entrance(dtype):
    def both(x, *given):
        return [F.dropout(each, 0.3) for each in (*[lay_out(x) for lay_out in LAYOUTS.values()], *given)]

    x = values(3, 8, 4, 6, dtype=dtype)
    inputs = [x, *[lay_out(x.clone()) for lay_out in LAYOUTS.values()]]
    assert assert_like_eager(both, *inputs, tolerance=0) == {"dropout": 2 * len(LAYOUTS)}


@once
def test_the_caches_tell_alignments_apart():
    for offset in (0, 1):
        torch.compiler.reset()
        assert_like_eager(lambda x: F.dropout(x, 0.3), values(64 + offset)[offset:], tolerance=0)


@once
def test_dynamic_shapes_need_no_recompiling():
    def function(x):
        return F.dropout(x.transpose(0, 1), 0.3), F.dropout1d(x, 0.3), F.dropout(x[1:, :, 1:]), F.dropout(x[1])

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for at, shape in enumerate([(4, 6, 8), (3, 5, 7), (16, 2, 3)]):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            assert assert_like_eager(function, leaf(*shape), compiled=compiled) == {"dropout": 3, "feature_dropout": 1}


@once
@pytest.mark.parametrize("needs_grad", [True, False])
def test_draws_keep_the_programs_order(needs_grad):
    def branches(x, weight):
        early, twice = F.dropout(x, 0.1), F.dropout(x, 0.1)
        noise, depth = torch.rand_like(x), x.new_empty(len(x), 1).bernoulli_(0.7)
        deep = F.dropout(F.dropout(x @ weight, 0.2) @ weight + torch.randn_like(x), 0.3)
        late = F.dropout(weight, 0.4)
        return late, (deep @ weight) * depth, twice + noise, early @ late

    inputs = [values(*shape).requires_grad_(needs_grad) for shape in ((6, 8), (8, 8))]
    assert assert_like_eager(branches, *inputs, emulated=False) == {"dropout": 5}


@once
@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_draw_whose_result_is_unused_still_moves_the_generator(needs_grad):
    def wasteful(x):
        F.dropout(x * 2), F.dropout1d(x), torch.rand_like(x)
        return F.dropout(x + torch.ones_like(F.dropout(x)))

    counts = assert_like_eager(wasteful, values(6, 8).requires_grad_(needs_grad), emulated=False)
    assert counts == {"dropout": 3, "feature_dropout": 1}


@once
def test_a_draw_whose_result_is_unused_keeps_its_place(monkeypatch):
    def wasteful(x):
        first = F.dropout(x, 0.1)
        F.dropout(x * 2, 0.2), torch.rand_like(x), torch.native_dropout(x * 3, 0.3, True)
        return F.dropout(x, 0.4) + first

    def latest_first(nodes, *rest, **named):
        """Inductor may take any order that the dependencies allow."""
        return nodes[0].scheduler.topological_sort_schedule(nodes[::-1])

    monkeypatch.setattr("torch._inductor.memory.reorder_for_peak_memory", latest_first)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        served_ops = gems_dropout.use_gems(compiled=True, exclude=["native_dropout"])
        monkeypatch.setattr(compiled_runs, "compiled_on", lambda: served_ops)
        monkeypatch.setattr(compiled_runs, "stock", lambda: served_ops)
        assert assert_like_eager(wasteful, leaf(6, 8), emulated=False) == {"dropout": 3}


def encoder(layers=3):
    return seeded(nn.TransformerEncoder, nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), layers)


@once
@pytest.mark.parametrize("prepare", [lambda model: model, gems_dropout.fuse], ids=["plain", "fused"])
def test_a_model_of_several_layers(prepare):
    model = encoder(3 if ON_GPU else 2)
    other = prepare(copy.deepcopy(model))
    input = leaf(2, 8, 32)
    counts = assert_like_eager(model, input, compiled=torch.compile(other, fullgraph=True), tolerance=1e-3)
    # A CPU's attention drops by the math path.
    assert counts == ({"dropout": 9, "scaled_dot_product_attention": 3} if ON_GPU else {"dropout": 8})


@once
def test_the_dropout_inside_attention():
    attention = seeded(nn.MultiheadAttention, 16, 2, dropout=0.3)

    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return *attention(x, x, x, need_weights=True), F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)

    assert assert_like_eager(attend, leaf(5, 3, 16)) == {"dropout": 2}


@once
def test_hand_written_attention_is_not_turned_into_sdpa():
    def attend(x):
        return F.dropout((x @ x.transpose(-2, -1)).div(4.0).softmax(-1), 0.2) @ x

    assert assert_like_eager(attend, leaf(2, 2, 8, 16)) == {"dropout": 1}


def block(x):
    depth = x.new_empty(len(x), 1).bernoulli_(0.7)
    return F.alpha_dropout(F.dropout(x.sin() @ x.T, 0.3).cos(), 0.2, True).sin() @ x * depth


def saving_products(ctx, op, *arguments, **keywords):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, saving_products),
    },
}


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=[once] * (kind != "non-reentrant")) for kind in CHECKPOINTS])
def test_a_checkpoint_uses_its_forwards_masks(kind):
    def checkpointed(x):
        return checkpoint(block, F.dropout(checkpoint(block, x, **CHECKPOINTS[kind])), **CHECKPOINTS[kind])

    compiled = torch.compile(checkpointed, fullgraph=True)
    input = leaf(6, 8, dtype=torch.float64)  # The two blocks magnify rounding a thousand times.
    counts = assert_like_eager(lambda x: block(F.dropout(block(x))), input, compiled=compiled, emulated=False)
    assert counts == {"dropout": 3, "alpha_dropout": 2}


@once
@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_every_memory_budget_uses_the_forwards_masks(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        counts = assert_like_eager(lambda x: block(block(x)), leaf(6, 8), emulated=False)
    assert counts == {"dropout": 2, "alpha_dropout": 2}


@once
def test_a_bit_for_each_element_is_saved_and_in_a_checkpoint_not_even_that():
    def saved_bytes(function):
        input, compiled = leaf(64, 64), torch.compile(function, fullgraph=True)
        return sum(each.nbytes for each in saved_by(lambda: compiled(input)) if each is not input)

    with compiled_on():
        assert 512 <= saved_bytes(F.dropout) < 520
        assert saved_bytes(lambda x: checkpoint(F.dropout, x, use_reentrant=False)) == 16


@pytest.mark.gpu
def test_reduce_overhead_draws_afresh_on_each_replay():
    def steps(model, context):
        torch.manual_seed(1)
        input, results = leaf(2, 8, 32), []
        with context():
            for _ in range(5):
                output = model(input)
                results.append([output.clone(), torch.autograd.grad(output.sin().sum(), input)[0].clone()])
        return results, rng_state()

    model = encoder(2)
    counters.clear()
    actual, expected = steps(torch.compile(model, mode="reduce-overhead"), compiled_on), steps(model, stock)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return None


@once
def test_a_users_passes_run_and_the_configuration_is_never_changed():
    before, (early, late, option) = torch._inductor.config.get_config_copy(), (Counting() for _ in range(3))
    with torch._inductor.config.patch(joint_custom_pre_pass=early):
        gems_dropout.enable(compiled=True)
        with torch._inductor.config.patch(post_grad_custom_post_pass=late):
            assert assert_like_eager(F.dropout, values(8))
        compiled = torch.compile(F.dropout, options={"post_grad_custom_post_pass": option, "fallback_random": False})
        assert assert_like_eager(F.dropout, values(8), compiled=compiled)
    gems_dropout.disable()
    assert (early.calls, late.calls, option.calls) == (2, 1, 1) and torch._inductor.config.get_config_copy() == before


@once
def test_cached_graphs_never_cross_between_settings_or_versions(monkeypatch, tmp_path):
    def compile_anew(**setting):
        torch.compiler.reset()
        counters.clear()
        gems_dropout.reset_stats()
        with gems_dropout.use_gems(**setting):
            torch.compile(lambda x: F.dropout(x, salt))(values(8))
        return served("dropout"), counters["inductor"]["fxgraph_cache_hit"]

    salt = 0.25 + hash(str(tmp_path)) % 2**30 / 2**32  # so that no earlier run has left this graph
    settings = [{}, {"compiled": True}, {}, {"compiled": True}, {"compiled": True, "exclude": ["dropout"]}]
    assert [compile_anew(**each) for each in settings] == [(0, 0), (1, 0), (0, 1), (1, 1), (0, 0)]
    monkeypatch.setattr(options, "source_digest", lambda: "another version")
    assert compile_anew(compiled=True) == (1, 0)


@once
def test_a_graph_keeps_the_setting_that_it_was_compiled_under(tmp_path):
    before, under = torch.compile(lambda x: F.dropout(x, 0.1)), torch.compile(lambda x: F.dropout(x, 0.2))
    before(values(8))
    with gems_dropout.use_gems(compiled=True, record=True, path=tmp_path / "log"):
        before(values(8)), under(values(8))
    under(values(8))
    assert served() == 2 and (tmp_path / "log").read_text().count("GEMS DROPOUT") == 1


@once
def test_export_sees_stocks_ops():
    with compiled_on():
        program = torch.export.export(nn.Sequential(nn.Dropout(), nn.Dropout1d()), (values(4, 8),)).run_decompositions()
    assert "native_dropout" in program.graph_module.code and "gems_dropout" not in program.graph_module.code


@once
@pytest.mark.parametrize("name", ["dropout", "dropout_"])
def test_a_failed_self_check_leaves_the_mask_to_stock(monkeypatch, name):
    monkeypatch.setattr(selfcheck, "verdicts", dict.fromkeys(kinds_of(OPS[name], DEVICE), Declined(MISMATCH)))
    input = values(5, 7).T
    torch.manual_seed(1)
    bits = DRAW_BITS(name, 0.75, input.dtype, input.shape, input.stride(), 0, [1, 0], DEVICE, 0, None)
    torch.manual_seed(1)
    keep = torch.native_dropout(input, 0.25, True)[1] if name == "dropout" else torch.dropout_(input, 0.25, True) != 0
    assert_same((bits[:, None] >> torch.arange(8, device=DEVICE) & 1).flatten()[:35].bool(), keep.T.flatten())
    assert gems_dropout.stats()[name].stock_calls == {"self-check found other bits": 1}


@once
def test_without_the_hook_one_warning_says_so_and_inductor_does_as_before():
    program = """
import warnings, torch, gems_dropout
import torch._inductor.compile_fx, torch._inductor.fx_passes.control_dependencies as module
del module.preserve_node_ordering
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    gems_dropout.enable(compiled=True)
    dropout = torch.compile(torch.nn.functional.dropout, dynamic=False)
    output = torch.cat([dropout(torch.ones(size, device=gems_dropout.device)) for size in (64, 32)])
ours = [str(each.message) for each in seen if str(each.message).startswith("gems_dropout")]
print(len(ours), "preserve_node_ordering" in ours[0], set(output.tolist()))
print(gems_dropout.stats()["dropout"].triton_calls)
"""
    assert output_of("-c", program) == "1 True {0.0, 2.0}\n0\n"


def test_compiled_must_be_a_bool():
    with pytest.raises(TypeError, match="compiled must be True or False"):
        gems_dropout.enable(compiled="no")
    assert not gems_dropout.all_registered_keys()


@once
def test_the_scale_is_rounded_as_stocks_forward_rounds_it():
    assert assert_like_eager(lambda x: F.dropout(x, 0.15), values(64), tolerance=0) == {"dropout": 1}


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_attention_takes_its_place_among_the_draws_if_it_drops(p, monkeypatch):
    graph, ordered = torch.fx.Graph(), {}
    x, attention = graph.placeholder("x"), torch.ops.aten._scaled_dot_product_efficient_attention.default
    first = graph.call_function(torch.ops.aten.rand_like.default, (x,))
    attended = graph.call_function(attention, (x, x, x, None, True, p))
    result = graph.call_function(operator.getitem, (attended, 0))
    last = graph.call_function(torch.ops.aten.rand_like.default, (x,))
    for node in (first, result, last):
        node.meta["val"] = values(1)
    monkeypatch.setattr(ordering.inductor_private, "run_after", lambda graph, earlier: ordered.update(earlier))
    ordering.keep_order(graph)
    assert ordered == ({attended: first, last: result} if p else {last: first})
