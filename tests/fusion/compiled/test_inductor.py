"""`fuse(model, inductor=True)` compiles the blocks that it captures, and keeps its promise."""

import copy
import gc
import io
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import gems_dropout
import sdpa
from adapters import INPUTS, lora
from families import call, family
from fusing import Calls, assert_close_to, mlp, patterns_run, seeded, sites, step, stock, without_cudnn
from gems_dropout.compiled import options
from gems_dropout.fusion.capture import compiled_branches
from gems_dropout.runtime.private import inductor_private
from helpers import DEVICE, leaf, saved_by, values
from stochastic_depth import LIBRARIES, WIDTH, Residual

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("compiler")]

INPUT = values(4, 8)


@pytest.fixture
def compiles():
    with mock.patch.object(inductor_private, "compile_both_passes", wraps=inductor_private.compile_both_passes) as spy:
        yield spy


def fused_copy(model, **settings):
    return gems_dropout.fuse(copy.deepcopy(model), inductor=True, **settings)


def assert_alike(fused, model, *inputs, **options):
    assert_close_to(*[step(each, *inputs, backend=stock, **options) for each in (fused, model)])


def assert_compiled(model):
    assert patterns_run(model) and not any(site.reason for site in sites(model).values() if site.route == "fused")


class Block(nn.Module):
    def __init__(self, function=None, p=0.3):
        super().__init__()
        self.dense, self.norm, self.dropout = nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(p)
        self.function = function or (lambda self, x: self.norm(x + self.dropout(self.dense(x))))

    def forward(self, x):
        return self.function(self, x)


def test_blocks_compile_once_whatever_their_rates_and_once_more_for_changing_lengths(compiles, launches):
    model = family("bert", "sdpa", num_hidden_layers=3)
    for at, dropout in enumerate(each for each in model.modules() if isinstance(each, nn.Dropout)):
        dropout.p = 0.05 * at
    fused = fused_copy(model, exclude=["embeddings"])
    counters.clear()
    for length, count in [(11, 1), (7, 2), (20, 2)]:
        assert_alike(fused, model, call=lambda model, length=length: call(model, length=length))
        assert compiles.call_count == count
    assert patterns_run(fused) == {"attention", "inductor"}
    # On a GPU, Inductor's kernels time themselves when they first run.
    assert not [name for each in counters.values() for name in each if not name.startswith("benchmarking.")]
    assert_compiled(fused.encoder)
    assert "fused_call(name = 'compiled_sdpa'" in gems_dropout.fused_code(fused)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_stochastic_depth_compiles_once_for_all_rates(compiles, library):
    model = seeded(Residual, library=LIBRARIES[library])
    fused = fused_copy(model)
    for p in (0.5, 0.2):
        model.path.drop_prob = fused.path.drop_prob = p
        assert_alike(fused, model, values(8, 3, WIDTH))
    assert compiles.call_count == 1 and patterns_run(fused) == {"inductor"}


def test_two_equal_draws_stay_two():
    model = seeded(Residual, p=0.5)
    model.branch = model.path
    assert_alike(fused := fused_copy(model), model, values(16, WIDTH))
    assert patterns_run(fused) == {"inductor"}


def test_a_rate_that_no_op_of_ours_takes_is_guarded(compiles):
    model = seeded(Block, lambda self, x: F.dropout1d(self.dropout(x), self.dropout.p))
    fused = fused_copy(model)
    for p in (0.3, 0.6, 0.3):
        model.dropout.p = fused.dropout.p = p
        assert_alike(fused, model, INPUT)
    assert compiles.call_count == 2
    assert_compiled(fused)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_a_compiled_block(is_reentrant):
    def gradients(model, x):
        checkpoint(model, x, use_reentrant=is_reentrant).sin().sum().backward()
        return [each.grad.requires_grad_() * 1 for each in (x, *model.parameters()) if each.grad is not None]

    model, input = lora(), values(5, INPUTS)
    fused = fused_copy(model)
    outcomes = []
    for each in (fused, model):
        torch.manual_seed(0)
        with stock():
            outcomes.append(gradients(each, input.clone().requires_grad_()))
    torch.testing.assert_close(*outcomes)
    assert_compiled(fused)


def test_a_dropout_saves_a_bit_for_each_element():
    model, input = fused_copy(Calls(lambda x: F.dropout(x, 0.1) + x)), leaf(64, 64)
    assert 512 <= sum(each.nbytes for each in saved_by(lambda: model(input))) < 530


def test_whatever_stock_does_not_save_may_be_written_before_backward():
    def written(model, x):
        output = model(given := x * 1)
        result = output * 1
        with torch.no_grad():
            for each in (given, output, model.dense.bias):
                each.mul_(0.5)
        return result

    # Left to itself, Inductor saves the input and the bias, and computes the sum again.
    model = seeded(Block, lambda self, x: self.dropout((x + self.dense.bias).sin() @ self.dense.weight).exp() * 1)
    assert_alike(fused := fused_copy(model), model, INPUT, call=written)
    assert_compiled(fused)


def test_attentions_output_may_be_written_though_our_kernel_needs_it():
    model = Calls(lambda q, v: F.dropout((q @ q.mT).softmax(-1), 0.2) @ v)
    fused, inputs = fused_copy(model), (values(1, 6, 8), values(1, 6, 8, seed=1))
    assert_alike(fused, model, *inputs, call=lambda model, *inputs: model(*inputs).mul_(-3))
    assert patterns_run(fused) == {"attention"}
    assert_compiled(fused)


def test_saved_tensor_hooks_may_give_a_tensor_back_in_another_layout():
    def offloading(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().contiguous(), lambda each: each):
            return model(x.T.contiguous().T)

    model = seeded(Block)
    assert_alike(fused := fused_copy(model), model, INPUT, call=offloading)
    assert_compiled(fused)


def test_a_graph_may_be_kept_for_a_second_backward_in_any_step():
    model = seeded(Block)
    fused = fused_copy(model)

    def twice(model, x):
        output = model(x)
        return output + torch.autograd.grad(output.sin().sum(), x, retain_graph=True)[0]

    assert_alike(fused, model, INPUT)
    assert_alike(fused, model, INPUT, call=twice)
    assert_compiled(fused)


def test_a_second_derivative_is_refused_by_the_settings_name():
    input = leaf(4, 8)
    with pytest.raises(RuntimeError, match=r"inductor=True.*no second derivative"):
        torch.autograd.grad(fused_copy(seeded(Block))(input).sum(), input, create_graph=True)


def test_backward_keeps_the_precision_of_a_part_without_autocast():
    def function(self, x):
        with torch.autocast(DEVICE.type, enabled=False):
            return self.dropout(self.dense(x))

    model = seeded(Block, function)
    assert_alike(fused := fused_copy(model), model, INPUT, autocast=torch.bfloat16)
    assert_compiled(fused)


def test_sdpas_backend_is_picked_anew_when_the_settings_change():
    model = Calls(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2))
    fused, input = fused_copy(model), values(2, 2, 20, 16)
    for backend in ("efficient", "math"):
        step(fused, input, backend=lambda backend=backend: sdpa.picking(backend, is_traced=True))
    assert [gems_dropout.stats()[name].triton_calls for name in (sdpa.NAME, "dropout")] == [1, 1]


def fail(*arguments):
    raise RuntimeError("no compiler")


NOT_COMPILED = {
    "several of its results": lambda self, x: (hidden := self.dense(x), self.dropout(hidden) + x),
    "writes its inputs or buffers": lambda self, x: self.dropout(self.dense(x.mul_(2))) + 1 * x,
    "Inductor failed: no compiler": None,
    "lacks a hook": None,
}


@pytest.mark.parametrize("reason", NOT_COMPILED)
def test_a_block_that_cannot_be_compiled_runs_as_the_eager_graph(monkeypatch, reason):
    monkeypatch.setattr(inductor_private, "compile_both_passes", fail)
    monkeypatch.setattr(options, "is_available", lambda: reason != "lacks a hook")
    model = seeded(Block, NOT_COMPILED[reason])
    assert_alike(fused := fused_copy(model), model, INPUT, call=lambda model, x: model(x * 1))
    assert "residual" in patterns_run(fused).pop() and reason in sites(fused)[""].reason


def test_a_model_with_several_results_has_its_children_compiled():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            logits = self.block(x)
            return logits.logsumexp(-1).mean(), logits

    def through_logits(model, x):
        loss, logits = model(x)
        return loss * torch.autograd.grad(loss, logits, retain_graph=True)[0]

    model = seeded(Classifier)
    assert_alike(fused := fused_copy(model), model, INPUT, call=through_logits)
    assert patterns_run(fused) == {"inductor"}


def test_a_copy_and_a_pickle_keep_the_setting():
    torch.save(fused_copy(seeded(mlp)), file := io.BytesIO())
    loaded = copy.deepcopy(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_alike(loaded, seeded(mlp), INPUT)
    assert patterns_run(loaded) == {"inductor"}


def test_compiling_counts_no_fallback(backend):
    model = fused_copy(seeded(Block, lambda self, x: self.dropout(self.dense(x.T.sin().T))))
    model(leaf(4, 8))
    assert_compiled(model)
    assert gems_dropout.stats()["dropout"] == gems_dropout.OpStats(triton_calls=1)


def test_a_deleted_model_is_freed():
    model = fused_copy(seeded(Block))
    model(input := leaf(4, 8)).sum().backward()
    assert_compiled(model)
    alive = [weakref.ref(each.untyped_storage()) for each in (input, *model.parameters())]
    del model, input
    gc.collect()
    assert not any(each() for each in alive)


def test_the_setting_must_be_a_bool():
    with pytest.raises(TypeError, match=r"^inductor must be True or False"):
        gems_dropout.fuse(mlp(), inductor="yes")


def trained(model, seed, input):
    torch.manual_seed(seed)
    x = input.clone().requires_grad_()
    output = model(x * 1)
    return output, torch.autograd.grad(output.sin().sum(), [x, *model.parameters()])


def test_a_branch_that_skips_is_compiled_once_for_any_number_of_samples(compiles):
    class Reshaping(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(-1, WIDTH)).reshape(len(x), 3, WIDTH).tanh()

    model, input = seeded(lambda: Residual(Reshaping(WIDTH, WIDTH))), values(8, 3, WIDTH)
    fused = fused_copy(model, skip_dropped=True)
    for seed, p in enumerate([0.5, 0.5, 0.9, 0.2, 0.001]):
        model.path.drop_prob = fused.path.drop_prob = p
        torch.testing.assert_close(trained(fused, seed, input), trained(model, seed, input), rtol=1e-3, atol=1e-3)
    assert compiles.call_count == 1 and patterns_run(fused) == {"drop path, residual"}
    fused.path.drop_prob = 0.9
    poisoned = fused(input * math.inf)
    assert poisoned.isinf().any()  # Stock's branch would make NaN of all.


def test_past_its_bound_a_branch_skips_without_being_compiled(monkeypatch):
    monkeypatch.setattr(compiled_branches, "MAX_GRAPHS_FOR_A_BRANCH", 0)
    model, input = seeded(Residual), values(8, 3, WIDTH)
    fused = fused_copy(model, skip_dropped=True)
    with pytest.warns(RuntimeWarning, match="is not compiled, because it has been compiled for 0 shapes"):
        torch.testing.assert_close(trained(fused, 0, input), trained(model, 0, input))
    torch.testing.assert_close(trained(fused, 1, input[:, :2]), trained(model, 1, input[:, :2]))


@pytest.mark.gpu
def test_a_compiled_block_can_be_captured_in_a_cuda_graph():
    model = seeded(nn.TransformerEncoderLayer, 32, 2, 32, batch_first=True)
    fused, input = fused_copy(model), values(2, 8, 32)
    with without_cudnn(), torch.no_grad():
        fused(input)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = fused(input)
        for seed in range(2):
            torch.manual_seed(seed), graph.replay(), torch.manual_seed(seed)
            torch.testing.assert_close(output, model(input), rtol=1e-3, atol=1e-3)
    assert_compiled(fused)


@pytest.mark.gpu
def test_the_casts_of_a_blocks_weights_share_a_kernel_at_any_size():
    model = seeded(Block)
    fused, settings = fused_copy(model), {"autocast": torch.float16, "backend": stock}
    for rows in (4, 13):
        ours, sources = run_and_get_code(step, fused, values(rows, 8), **settings)
        assert any("combo_grid_meta" in each for each in sources)
        torch.testing.assert_close(ours, step(model, values(rows, 8), **settings), rtol=2e-2, atol=2e-2)
    assert_compiled(fused)
