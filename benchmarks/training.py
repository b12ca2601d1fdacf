"""The training step against speculators', with the same weights, batch and loss.

    python benchmarks/training.py

With a GPU it takes an 8B target's shapes, bfloat16, FlexAttention and torch.compile on both sides.
On a CPU it takes SmolLM2-135M's and float32, and speculators runs its dense fallback. Weights and
states are random, but for the part that times reading the demo's.
"""

import argparse
import ctypes
import gc
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import TOY, allocate_as_stages_do, in_turns, stage_paths, timed
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import CollateFn
from transformers import AutoConfig, LlamaConfig

from specflow.drafts.eagle3.config import Eagle3
from specflow.drafts.nn.attention import attend_runs
from specflow.formats.layers import layer_config
from specflow.states.corpus import Corpus, StoredStates
from specflow.states.packing import Pack, batch_by_tokens, pack_tokens
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training.data_module import Split
from specflow.training.distillation import Distillation
from specflow.training.losses import kl

GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32
HIDDEN, WIDTH, HEADS, KV_HEADS = (4096, 14336, 32, 8) if GPU else (576, 1536, 9, 3)
PACK, DOCUMENT, LAYERS = 2048, 256, [1, 2, 3]
REPEATS = 20 if GPU else 3
if TOY:
    HIDDEN, WIDTH, HEADS, KV_HEADS, PACK, DOCUMENT, REPEATS = 64, 128, 2, 1, 64, 32, 1
Step = Callable[[], float]


class Contest:
    """A target with no layers, a draft for it, and a pack."""

    def __init__(self, folder: str, vocabulary: int, share: float = 0.5) -> None:
        torch.manual_seed(0)
        self.folder, self.size, self.full = folder, vocabulary, max(vocabulary, 49152)
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=self.full,
            hidden_size=HIDDEN,
            intermediate_size=WIDTH,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            tie_word_embeddings=True,
        ).save_pretrained(folder)
        weights = {
            "model.embed_tokens.weight": torch.randn(self.full, HIDDEN) / HIDDEN**0.5,
            "model.norm.weight": torch.ones(HIDDEN),
        }
        save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
        mask = torch.arange(DOCUMENT) >= round(DOCUMENT * (1 - share))
        self.documents = [
            (
                index,
                torch.randint(vocabulary, [DOCUMENT]),
                mask,
                torch.randn(DOCUMENT - 1, 4, HIDDEN),
            )
            for index in range(PACK // DOCUMENT)
        ]

    def pack(self) -> Pack:
        packed = pack_tokens([document[:3] for document in self.documents])
        with_last = [torch.cat([states, states[-1:]]) for *_, states in self.documents]
        return packed.with_states(torch.cat(with_last))

    def distillation(self) -> Distillation:
        torch.manual_seed(0)
        head = load_head(Target(path=self.folder))
        method = Eagle3(init_from_target=False, scale_inputs=False, depth_share=1)
        draft = method.build(method.architecture(head.config, LAYERS, self.size))
        draft.initialise(head, torch.arange(self.size), self.pack())
        draft.lm_head.requires_grad_(False)
        return Distillation(draft, head, kl, temperature=1.0, bf16=GPU)

    def ours(self) -> Step:
        distillation, packed = self.distillation().to(DEVICE), self.pack().to(DEVICE)
        if GPU:
            distillation.compile_parts()

        def loss() -> torch.Tensor:
            outcome = distillation(packed)
            return outcome.loss / outcome.tokens

        return partial(step, distillation, loss)

    def theirs(self) -> Step:
        draft = self.distillation().draft
        model = Eagle3DraftModel.from_training_args(
            AutoConfig.for_model(**layer_config(draft.architecture)),
            t2d=torch.arange(self.full) < self.size if self.size < self.full else None,
            d2t=draft.d2t if self.size < self.full else None,
            draft_vocab_size=self.size,
            verifier_name_or_path=self.folder,
            target_layer_ids=LAYERS,
            ttt_steps=3,
            norm_before_residual=False,
            draft_attn_impl="simple_flex_attention" if GPU else "sdpa",
        )
        model.load_state_dict(draft.export(draft.state_dict()), strict=False)
        rows = []
        for _, tokens, mask, states in self.documents:
            states = torch.cat([states, states[-1:]])
            row = {"input_ids": tokens, "position_ids": torch.arange(DOCUMENT)}
            row |= {"loss_mask": mask.roll(-1), "lengths": torch.tensor([DOCUMENT])}
            row["hidden_states"] = states[:, :-1].flatten(1)
            rows.append(row | {"verifier_last_hidden_states": states[:, -1]})
        batch = CollateFn(PACK, HIDDEN, dtype=DTYPE, preprocess=shift_batch)(rows)
        batch = {name: x.to(DEVICE) for name, x in batch.items() if torch.is_tensor(x)}
        batch["loss_config"] = resolve_loss_config("kl_div", "fused" if GPU else "eager")
        model.to(DEVICE)
        return partial(step, model, lambda: model(**batch, ttt_step_loss_decay=0.8)[1])


def step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> float:
    model.zero_grad()
    with torch.autocast(DEVICE.type, DTYPE, enabled=GPU):
        value = loss()
    value.backward()
    return value.item()


def memory(peak: bool = False) -> int:
    """Bytes in use, from which a new peak is counted; or that peak."""
    if not peak:
        gc.collect()
    if GPU:
        if not peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if not peak:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def speed(folder: str) -> None:
    print("| Draft vocabulary | Supervised | Speed | Losses |\n|---|---|---|---|")
    for size, share in [(8192, 0.25), (8192, 0.5), (8192, 0.9), (32000, 0.5)]:
        contest, losses = Contest(folder, size, share), {}
        steps = {"ours": contest.ours(), "theirs": contest.theirs()}

        def take(side: str, steps: dict = steps, losses: dict = losses) -> None:
            losses[side] = steps[side]()

        ours, theirs = in_turns([partial(take, side) for side in steps], REPEATS)
        both = ", ".join(f"{loss:.4f}" for loss in losses.values())
        print(f"| {size} | {share:.0%} | {theirs / ours:.2f}x | {both} |", flush=True)


def peak_memory(folder: str) -> None:
    contest, peaks = Contest(folder, 150_000), []
    for make in (contest.ours, contest.theirs):
        before, work = memory(), make()
        memory()
        work()
        peaks.append(memory(peak=True) - before)
        del work
    sizes = " and ".join(f"{peak / 1e9:.2f} GB" for peak in peaks)
    print(f"Peak memory with 150k tokens, weights included: {sizes}: {peaks[0] / peaks[1]:.2f}x")


def attention() -> None:
    """Of the third step of training-time test, on every row."""

    def attend(tokens: int, document: int) -> None:
        shapes = [(tokens, 1, HEADS), (2, tokens, KV_HEADS), (2, tokens, 2, KV_HEADS)]
        query, context, own = (
            torch.ones(*shape, HIDDEN // HEADS, device=DEVICE, dtype=DTYPE, requires_grad=True)
            for shape in shapes
        )
        lengths = [document] * (tokens // document)
        attend_runs(query, torch.arange(tokens), context, own, lengths).sum().backward()

    print("| Pack | Document | Time | Memory |\n|---|---|---|---|")
    found = []
    for sizes in [(2048, 512), (16384, 512), (16384, 4096), (16384, 16384)]:
        work = partial(attend, *sizes)
        seconds = in_turns([work], REPEATS)[0] if GPU or sizes[1] == 512 else None
        before, once = memory(), timed(work)
        found.append((seconds or once, memory(peak=True) - before))
        ratios = " | ".join(f"{a / b:.1f}x" for a, b in zip(found[-1], found[0], strict=True))
        print(f"| {sizes[0]} | {sizes[1]} | {ratios} |", flush=True)


def loading(folder: str, store: str) -> None:
    """Reading runs beside the step, so this is the most that it can cost."""
    states = stage_paths("+experiment=smollm2_chat", f"store={store}", "until=generate")
    corpus = Corpus(states["generate"], "train")
    split = Split(corpus, StoredStates(corpus), (4, 576))
    work = batch_by_tokens(np.random.RandomState(0).permutation(len(corpus)), corpus.lengths, PACK)
    reading = sum(timed(partial(split.read, batch.tolist())) for batch in work) / len(work)
    (stepping,) = in_turns([Contest(folder, 8192).ours()], REPEATS)
    print(f"Reading a pack takes {reading / stepping:.1%} of a step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="speed, memory, attention, loading; default: all")
    parser.add_argument("--store", default="outputs/store")
    options = parser.parse_args()
    allocate_as_stages_do()
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "speed": partial(speed, folder),
            "memory": partial(peak_memory, folder),
            "attention": attention,
            "loading": partial(loading, folder, options.store),
        }
        for name in options.parts or parts:
            parts[name]()


if __name__ == "__main__":
    main()
