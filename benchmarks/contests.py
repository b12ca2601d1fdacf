"""One training step in specflow and in speculators, with the same weights, pack and loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from common import TOY
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.dflash import core as dflash_core
from speculators.models.dspark.core import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import CollateFn
from transformers import AutoConfig, LlamaConfig

from specflow.drafts.config import Algorithm
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.formats.layers import layer_config
from specflow.states.packing import Pack, pack_tokens
from specflow.target.config import Target
from specflow.target.head import load_head
from specflow.training.distillation import Distillation, PassResult
from specflow.training.losses import kl

GPU = torch.cuda.is_available()
DEVICE, DTYPE = torch.device("cuda" if GPU else "cpu"), torch.bfloat16 if GPU else torch.float32
HIDDEN, WIDTH, HEADS, KV_HEADS = (4096, 14336, 32, 8) if GPU else (576, 1536, 9, 3)
PACK, DOCUMENT, LAYERS = 2048, 256, [1, 2, 3]
if TOY:
    HIDDEN, WIDTH, HEADS, KV_HEADS, PACK, DOCUMENT = 64, 128, 2, 1, 64, 32
THEIR_LOSS_KERNEL = "fused" if GPU else "eager"
Step = Callable[[], float]  # runs a forward and a backward pass, and returns the loss


class Contest(ABC):
    """A target with no layers, a draft for it, and a pack."""

    method: Algorithm
    unsupervised_tail = 0  # tokens at the end of each document

    def __init__(self, folder: str, draft_vocab_size: int, supervised_share: float = 0.5) -> None:
        torch.manual_seed(0)
        self.folder = folder
        self.draft_vocab_size, self.vocab_size = draft_vocab_size, max(draft_vocab_size, 49152)
        LlamaConfig(
            architectures=["LlamaForCausalLM"],
            vocab_size=self.vocab_size,
            hidden_size=HIDDEN,
            intermediate_size=WIDTH,
            num_attention_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            tie_word_embeddings=True,
        ).save_pretrained(folder)
        weights = {
            "model.embed_tokens.weight": torch.randn(self.vocab_size, HIDDEN) / HIDDEN**0.5,
            "model.norm.weight": torch.ones(HIDDEN),
        }
        save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})

        reply_end = DOCUMENT - self.unsupervised_tail
        self.mask = torch.zeros(DOCUMENT, dtype=torch.bool)
        self.mask[max(reply_end - round(DOCUMENT * supervised_share), 0) : reply_end] = True
        self.tokens = torch.randint(draft_vocab_size, [PACK // DOCUMENT, DOCUMENT])
        self.states = torch.randn(*self.tokens.shape, len(LAYERS) + 1, HIDDEN)

    def pack(self) -> Pack:
        documents = [(index, tokens, self.mask) for index, tokens in enumerate(self.tokens)]
        return pack_tokens(documents).with_states(self.states.flatten(0, 1))

    def distillation(self) -> Distillation:
        torch.manual_seed(0)
        head = load_head(Target(path=self.folder))
        architecture = self.method.architecture(head.config, LAYERS, self.draft_vocab_size)
        draft = self.method.build(architecture)
        draft.initialise(head, torch.arange(self.draft_vocab_size), self.pack())
        draft.lm_head.requires_grad_(False)
        return Distillation(draft, head, kl, temperature=1.0, bf16=GPU)

    def ours(self) -> Step:
        distillation, pack = self.distillation().to(DEVICE), self.pack().to(DEVICE)
        if GPU:
            distillation.compile_parts()
        return partial(_step, distillation, lambda: self.as_their_loss(distillation(pack)))

    @abstractmethod
    def as_their_loss(self, result: PassResult) -> torch.Tensor:
        """Divide our summed loss by what speculators divides its own by."""

    @abstractmethod
    def theirs(self) -> Step: ...

    def their_model(self, model_class: Any, **options: Any) -> torch.nn.Module:
        draft = self.distillation().draft
        is_reduced = self.draft_vocab_size < self.vocab_size
        model = model_class.from_training_args(
            AutoConfig.for_model(**layer_config(draft.architecture)),
            t2d=torch.arange(self.vocab_size) < self.draft_vocab_size if is_reduced else None,
            d2t=draft.d2t if is_reduced else None,
            draft_vocab_size=self.draft_vocab_size,
            verifier_name_or_path=self.folder,
            target_layer_ids=LAYERS,
            draft_attn_impl="simple_flex_attention" if GPU else "sdpa",
            **options,
        )
        model.load_state_dict(draft.export(draft.state_dict()), strict=False)
        return model.to(DEVICE)

    def their_batch(self, preprocess: Any = None) -> dict[str, Any]:
        rows = [
            {
                "input_ids": tokens,
                "position_ids": torch.arange(DOCUMENT),
                "loss_mask": self.mask.roll(-1),  # they mask by the token before the guessed one
                "lengths": torch.tensor([DOCUMENT]),
                "hidden_states": states[:, :-1].flatten(1),
                "verifier_last_hidden_states": states[:, -1],
            }
            for tokens, states in zip(self.tokens, self.states, strict=True)
        ]
        batch = CollateFn(PACK, HIDDEN, dtype=DTYPE, preprocess=preprocess)(rows)
        tensors = {
            name: value.to(DEVICE) for name, value in batch.items() if torch.is_tensor(value)
        }
        return tensors | {"loss_config": resolve_loss_config("kl_div", THEIR_LOSS_KERNEL)}


class Eagle3Contest(Contest):
    method = Eagle3(init_from_target=False, scale_inputs=False, depth_share=1)

    def as_their_loss(self, result: PassResult) -> torch.Tensor:
        return result.loss / result.tokens

    def theirs(self) -> Step:
        model = self.their_model(Eagle3DraftModel, ttt_steps=3, norm_before_residual=False)
        batch = self.their_batch(shift_batch)
        return partial(_step, model, lambda: model(**batch, ttt_step_loss_decay=0.8)[1])


class DSparkContest(Contest):
    """With the default sizes: 2 layers, and blocks of 8 from a quarter of the reply's tokens."""

    method = DSpark(init_from_target=False, scale_inputs=False)
    unsupervised_tail = method.block_size  # speculators has no anchor that near a pack's end

    def as_their_loss(self, result: PassResult) -> torch.Tensor:
        return result.loss / len(result.token)

    def theirs(self) -> Step:
        with torch.no_grad():
            result = self.distillation()(self.pack())
        anchors = (result.token[result.depth == 0] - 1).to(DEVICE)
        model = self.their_model(
            DSparkDraftModel,
            block_size=self.method.block_size,
            markov_rank=self.method.markov_rank,
            mask_token_id=self.vocab_size - 1,
            sample_from_anchor=True,
            sliding_window_non_causal=True,
        )
        overlap_loss = resolve_loss_config("tv", THEIR_LOSS_KERNEL)["tv"][0]
        batch = self.their_batch() | {"max_anchors": len(anchors), "tv_loss_fn": overlap_loss}

        def loss() -> torch.Tensor:
            # In the place of their random anchors, take the ones that our side draws.
            with mock.patch.object(
                dflash_core, "select_anchors", lambda *_: (anchors, anchors > 0)
            ):
                return model(**batch)[1]

        return partial(_step, model, loss)


def _step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> float:
    model.zero_grad()
    with torch.autocast(DEVICE.type, DTYPE, enabled=GPU):
        value = loss()
    value.backward()
    return value.item()
