"""Each fast path against a plain way to compute the same."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import flex_attention

from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dflash2.config import DFlash2
from specflow.drafts.draft import Guesses
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.nn import attention, flex
from specflow.drafts.peagle.config import PEagle
from specflow.runtime import cache
from specflow.runtime.attention import AttentionOptions
from specflow.runtime.cpu import linear
from specflow.training import chunked, losses, optimizers
from tests.drafts.attention_reference import run_by_run, runs
from tests.drafts.support import DOCUMENTS, WIDTH, distillation, pack
from tests.support import ROOT


@pytest.mark.parametrize("path", ["blocks", "recomputed", "flex"])
@pytest.mark.parametrize(
    ("queries", "keys", "window", "causal"),
    [(1, 0, None, True), (1, 2, 9, True), (3, 3, None, False), (3, 3, 2, False)],
)
def test_attention_in_training(monkeypatch, path, queries, keys, window, causal):
    monkeypatch.setattr(attention, "_BLOCK", 32)
    monkeypatch.setattr(attention, "_KEPT_KEYS", 0 if path == "recomputed" else 1000)
    monkeypatch.setattr(attention, "_uses_flex", lambda device: path == "flex")
    # Uncompiled, it has a backward pass on any device, behind this check.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *inputs: None)
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention.flex_attention)
    monkeypatch.delenv("TORCHDYNAMO_DISABLE")
    inputs = runs(queries, keys)
    results = []
    for attend in (attention.attend_runs, run_by_run):
        output = attend(*inputs, window, causal)
        results.append(
            [output, *torch.autograd.grad(output.sin().sum(), [inputs[i] for i in (0, 2, 3)])]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_flex_lists_the_tiles_that_are_seen_and_those_that_are_full():
    rows = torch.arange(1024)
    ranges = torch.stack([rows // 300 * 300, rows + 1, 1024 + 2 * rows, 1026 + 2 * rows], dim=1)
    mask = flex.block_mask(ranges, 3072, rows.device)
    seen = mask.mask_mod(0, 0, rows[:, None], torch.arange(3072))
    tiles = seen.view(8, 128, 24, 128)
    full, partial = tiles.all(3).all(1), tiles.any(3).any(1) & ~tiles.all(3).all(1)
    assert full.any() and partial.any()
    for side, expected in {
        "kv": partial,
        "full_kv": full,
        "q": partial.T,
        "full_q": full.T,
    }.items():
        counts, indices = (
            getattr(mask, f"{side}_{part}")[0, 0] for part in ("num_blocks", "indices")
        )
        listed = [row[:count].tolist() for row, count in zip(indices, counts, strict=True)]
        assert listed == [row.nonzero()[:, 0].tolist() for row in expected], side


@pytest.mark.exhaustive
def test_compiled_kernels():
    """The GPU tests' own, in a process of its own, as other tests run with compilation off."""
    command = [sys.executable, "-m", "pytest", ROOT / "tests" / "gpu" / "test_kernels.py"]
    subprocess.run(command, env=os.environ | {"SPECFLOW_TEST_COMPILE": "1"}, check=True)


@pytest.mark.parametrize("method", [Eagle3(), PEagle(), DFlash(slot_weights="dpace")], ids=type)
def test_a_step_reads_nothing_back_from_its_device(tiny, monkeypatch, method):
    """Tensors on the meta device have no values, so any read fails."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)
    monkeypatch.setattr(torch, "autocast", lambda *device, **options: nullcontext())
    model, meta = distillation(tiny, method).to("meta"), torch.device("meta")
    loss = model(pack(DOCUMENTS, WIDTH).to(meta)).loss
    loss.backward()
    optimizers.make_optimizer(model.draft, optimizers.Training(), 1e-3).step()
    with pytest.raises(RuntimeError, match="meta"):
        loss.item()


@pytest.mark.parametrize("name", ["kl", "lk_hybrid"])
def test_the_chunked_head_and_loss(monkeypatch, name):
    monkeypatch.setattr(chunked, "_CPU_LOGITS", 1)
    torch.manual_seed(0)
    features, head = (torch.randn(rows, 8, requires_grad=True) for rows in (300, 20))
    teacher, loss = torch.randn(100, 20).log_softmax(-1), getattr(losses, name)
    guesses = Guesses(features, torch.arange(100).repeat(3), None, torch.rand(300))
    fast, best = chunked.head_and_loss(guesses, head, teacher.__getitem__, loss)
    logits = features @ head.T
    plain = loss(logits.log_softmax(-1), teacher[guesses.token]) @ guesses.weight
    assert best.equal(logits.argmax(-1))
    results = [
        [value, *torch.autograd.grad(2 * value, [features, head])] for value in (fast, plain)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 3, 32])
def test_muon_by_eigenvalues(rank):
    torch.manual_seed(0)
    x = torch.randn(32, rank) @ torch.randn(rank, 80)
    x /= x.norm() + 1e-7
    torch.testing.assert_close(
        optimizers.newton_schulz_by_eigenvalues(x),
        optimizers.newton_schulz_by_matmul(x),
        atol=2e-4,
        rtol=0,
    )


def test_the_example_in_the_caches_docstring():
    kv_cache = cache.KVCache(1, 8, torch.device("cpu"))
    keys = torch.arange(7.0).view(7, 1, 1)  # each token's key and value is its first place
    kv_cache.store(0, kv_cache.begin_pass([0], [3]), keys[:3], keys[:3])
    step = kv_cache.begin_pass([0], [4], parents=[2, 3, 3, 2])
    kv_cache.store(0, step, keys[3:], keys[3:])
    assert step.positions.tolist() == [3, 4, 4, 3]
    visible = step.mask(AttentionOptions(), 1, kv_cache.device)[0, 0]
    assert [row.nonzero()[:, 0].tolist() for row in visible[2:]] == [[0, 1, 2, 3, 5], [0, 1, 2, 6]]

    kv_cache.roll_back(0, 3, path=[3, 5])
    step = kv_cache.begin_pass([0], [1])
    kv_cache.store(0, step, keys[:1], keys[:1])
    mean_value = kv_cache.attend(0, step, torch.zeros(1, 1, 1), AttentionOptions())
    assert mean_value.item() == pytest.approx((0 + 1 + 2 + 3 + 5 + 0) / 6)


@pytest.mark.parametrize("window", [None, 5])
def test_ragged_attention(monkeypatch, window):
    torch.manual_seed(0)
    kept, slots = cache.KVCache(5, 30, torch.device("cpu")), [4, 0, 2]
    kept.store(0, kept.begin_pass(slots, [20, 1, 9]), *torch.randn(2, 30, 2, 8))
    step, query = kept.begin_pass(slots, [1, 1, 1]), 30 * torch.randn(3, 6, 8)
    kept.store(0, step, *torch.randn(2, 3, 2, 8))
    padded = kept.attend(0, step, query, AttentionOptions(window=window))
    monkeypatch.setattr(cache, "_MIN_RAGGED_BATCH", 1)
    monkeypatch.setattr(cache, "scaled_dot_product_attention", None)
    torch.testing.assert_close(kept.attend(0, step, query, AttentionOptions(window=window)), padded)


@pytest.mark.parametrize("window", [None, 1, 5, 100])
def test_prompt_attention(monkeypatch, window):
    torch.manual_seed(0)
    kept, slots = cache.KVCache(5, 30, torch.device("cpu")), [4, 0, 2]
    kept.store(0, kept.begin_pass([4, 2], [20, 3]), *torch.randn(2, 23, 2, 8))
    step, query = kept.begin_pass(slots, [7, 9, 1]), 3 * torch.randn(17, 6, 8)
    kept.store(0, step, *torch.randn(2, 17, 2, 8))
    masked = kept.attend(0, step, query, AttentionOptions(scale=0.2, window=window))
    monkeypatch.setattr(cache, "_MIN_PROMPT_TOKENS", 9)
    monkeypatch.setattr(cache, "scaled_dot_product_attention", None)
    torch.testing.assert_close(
        kept.attend(0, step, query, AttentionOptions(scale=0.2, window=window)), masked
    )


@pytest.mark.parametrize(
    ("saved_as", "scale", "halved"),
    [(torch.bfloat16, 8, True), (torch.float32, 1, False), (torch.bfloat16, 2**24, False)],
)
def test_packed_layers(saved_as, scale, halved):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(64, 48)).to(saved_as).float().requires_grad_(False)
    plain[0].weight *= scale
    fast, x = copy.deepcopy(plain), torch.randn(1, 3, 64)
    linear.pack_linears(fast)
    torch.testing.assert_close(fast(x) / scale, plain(x) / scale, atol=2e-6, rtol=0)
    if torch.backends.quantized.engine == "x86":
        assert isinstance(fast[0], linear.HalfLinear) == halved


@pytest.fixture
def onednn_calls(monkeypatch):
    """Send products of any size to oneDNN on any CPU, and list their shapes."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("This build of torch has no oneDNN.")
    calls, multiply = [], linear._OneDnnMatmul.apply

    def recorded(left, right):
        calls.append((left.shape, right.shape))
        return multiply(left, right)

    monkeypatch.setattr(linear, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(linear, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(linear._OneDnnMatmul, "apply", recorded)
    return calls


@pytest.mark.parametrize("algorithm", [Eagle3(), DSpark(), DFlash2()], ids=lambda it: it.name)
def test_a_training_pass_with_onednn_products(tiny, algorithm, onednn_calls):
    def loss_and_gradients():
        model = distillation(tiny, algorithm)
        loss = model(pack(DOCUMENTS, WIDTH)).loss
        loss.backward()
        return loss, {name: weight.grad for name, weight in model.draft.named_parameters()}

    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        plain = loss_and_gradients()
    assert not onednn_calls
    torch.testing.assert_close(loss_and_gradients(), plain, atol=1e-4, rtol=1e-4)
    assert onednn_calls


def test_onednn_products_leave_mixed_precision_to_autocast(onednn_calls):
    layer, x = linear.Linear(8, 4), torch.ones(2, 3, 8)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    assert not onednn_calls
    torch.testing.assert_close(layer(x), x @ layer.weight.T)
    assert onednn_calls == [((6, 8), (8, 4))]


MANY_SHAPES = """
import psutil, torch
from specflow.runtime.cpu import linear

linear.limit_kernel_caches()
for rows in range(1000, 400, -1):
    linear._OneDnnMatmul.apply(torch.ones(rows, 256), torch.ones(256, 256))
    if rows in (900, 401):
        print(psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_of_ever_new_shapes_do_not_grow_the_memory():
    """In a process of its own, because oneDNN reads its limits once."""
    printed = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], text=True)
    early_bytes, late_bytes = map(int, printed.split())
    assert late_bytes - early_bytes < 20e6


def test_a_drafts_layers_are_packed_for_decoding():
    model = torch.nn.Sequential(linear.Linear(64, 48)).requires_grad_(False)
    linear.pack_linears(model)
    assert isinstance(model[0], linear.PackedLinear | linear.HalfLinear)
