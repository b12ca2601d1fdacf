"""Hand-built packs and small drafts, and their counterparts in speculators."""

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, Qwen3Config

from specflow.formats.checkpoint import DraftHeader
from specflow.formats.format import Export
from specflow.formats.layers import layer_config
from specflow.formats.speculators import SpeculatorsFormat
from specflow.states.packing import pack_tokens
from specflow.target.head import load_head
from specflow.training import losses
from specflow.training.distillation import Distillation

LAYERS = [2, 4, 5]
WIDTH = (4, 64)


def document(mask, seed=0):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 259, (len(mask),), generator=generator)
    states = torch.randn(len(mask) - 1, *WIDTH, generator=generator)
    return seed, tokens, torch.tensor([mark == "x" for mark in mask]), states


DOCUMENTS = [
    document("......xxxxxxx", 1),
    document(".....xxx....xxxxx..", 2),
    document("." * 7 + "x", 3),
]


def pack(documents, width):
    """Of (index, tokens, mask, states). A document's last token has no states."""
    packed = pack_tokens([document[:3] for document in documents])
    parts = [pad(states, (0, 0, 0, 0, 0, 1)) for _, _, mask, states in documents if mask[2:].any()]
    return packed.with_states(torch.cat(parts) if parts else torch.zeros(3, *width))


def distillation(tiny, algorithm, loss="kl"):
    torch.manual_seed(0)
    head = load_head(tiny)
    takes_fewer_tokens = (
        algorithm.model_copy(update={"vocab_size": 100}).draft_vocab_size(320) < 320
    )
    vocabulary = torch.arange(3, 203, 2) if takes_fewer_tokens else torch.arange(320)
    draft = algorithm.build(algorithm.architecture(head.config, LAYERS, len(vocabulary)))
    draft.initialise(head, vocabulary, pack(DOCUMENTS, WIDTH))
    for weight in draft.parameters():  # so that no norm is the identity
        weight.requires_grad_().data += 0.05 * torch.randn_like(weight)
    return Distillation(draft, head, getattr(losses, loss), temperature=1.0, bf16=False)


def places_read(draft, packed, depth=None, states="aux"):
    """For each guess, its token and depth, and the places whose states it depends on."""
    inputs = getattr(packed, states).requires_grad_()
    guesses = draft(packed, depth)
    for features, token, step in zip(guesses.features, guesses.token, guesses.depth, strict=True):
        (gradient,) = torch.autograd.grad(features[0], inputs, retain_graph=True)
        yield (int(token), int(step)), gradient.abs().sum(1).nonzero()[:, 0].tolist()


def exported(algorithm, tiny, folder):
    """Our export as speculators loads it, with every weight checked."""
    from speculators import SpeculatorModel

    draft = distillation(tiny, algorithm).draft
    if len(draft.d2t) == len(draft.embedding):  # speculators then always loads the target's head
        draft.lm_head.weight.data = load_head(tiny).head
    about = {"target": tiny.path, "architectures": ["LlamaForCausalLM"]}
    header = DraftHeader(algorithm.name, draft.architecture, about)
    weights = draft.export(draft.state_dict())
    SpeculatorsFormat().write(folder, Export(algorithm, header, weights, tiny))
    theirs = SpeculatorModel.from_pretrained(str(folder))
    for name, weight in (weights | {"embed_tokens.weight": draft.embedding}).items():
        is_left_out = name == "d2t" and len(weight) == len(draft.embedding)
        assert is_left_out or theirs.state_dict()[name].equal(weight), name
    return theirs


def their_model(kind, draft, tiny, **options):
    config = AutoConfig.for_model(**layer_config(draft.architecture))
    maps = {"t2d": torch.isin(torch.arange(config.vocab_size), draft.vocabulary), "d2t": draft.d2t}
    weights = draft.export(draft.state_dict())
    if len(draft.d2t) == config.vocab_size:
        maps = {}
        del weights["d2t"]
    theirs = kind.from_training_args(
        config,
        **maps,
        draft_vocab_size=len(draft.d2t),
        verifier_name_or_path=tiny.path,
        target_layer_ids=LAYERS,
        draft_attn_impl="sdpa",
        **options,
    )
    report = theirs.load_state_dict(weights, strict=False)
    assert not report.unexpected_keys
    theirs.lm_head.requires_grad_(True)
    return theirs


def zlab_config(dflash_config):
    """A config for the tiny target, as SpecForge's block drafts take it."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 320, "head_dim": 32}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"block_size": 4, "num_target_layers": 8, "initializer_range": 0.2}
    return Qwen3Config(**sizes, dflash_config=dflash_config)


def their_batch(preprocess=None, shift=0):
    from speculators.train.data import CollateFn

    rows = []
    for _, tokens, mask, states in DOCUMENTS:
        states = torch.cat([states, states[-1:]])
        rows.append(
            {
                "input_ids": tokens,
                "hidden_states": states[:, :-1].flatten(1),
                "verifier_last_hidden_states": states[:, -1],
                "loss_mask": mask.roll(-shift),
                "lengths": torch.tensor([len(tokens)]),
                "position_ids": torch.arange(len(tokens)),
            }
        )
    return CollateFn(64, 64, dtype=torch.float32, preprocess=preprocess)(rows)


def shifted_batch():
    """For their EAGLE models, which mask by the token that is read and not the one predicted."""
    from speculators.models.eagle3.data import shift_batch

    return their_batch(shift_batch, 1)


def assert_same_gradients(draft, loss, theirs, their_loss):
    torch.testing.assert_close(loss, their_loss, atol=1e-4, rtol=1e-5)
    (loss + their_loss).backward()
    for name, weight in draft.named_parameters():
        expected = theirs.get_parameter(name).grad.view_as(weight)
        # Theirs have the input scale folded in.
        scales = {"fc.weight": draft.input_scale, "mask_hidden": 1 / draft.input_scale}
        expected = expected * scales.get(name, 1)
        assert expected.abs().max() > 0, name
        torch.testing.assert_close(weight.grad, expected, atol=1e-4, rtol=1e-4, msg=name)
