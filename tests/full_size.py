"""A training run at an experiment's real sizes, with a seeded target and made-up chats.

The rehearsal runs it on fake CUDA tensors, and the GPU tests on real ones.
"""

import json
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch.utils._python_dispatch import _disable_current_modes

from specflow.base.settings import parse
from specflow.chat.transcript import Sample
from specflow.cli.config import Config
from specflow.flow.stage import Context
from specflow.planning.estimates import estimate_train
from specflow.planning.workload import TokenTotals, Workload
from specflow.runtime import checks, runner
from specflow.stages import Train
from specflow.states.corpus import Corpus
from specflow.states.files import save_samples
from specflow.target import anatomy
from specflow.target.head import TargetHead
from specflow.target.tiny import tiny_target
from specflow.training import fit
from specflow.training.callback import TrainingCallback
from specflow.training.data_module import DraftDataModule
from tests.support import compose
from tests.target_configs import write_config


def write_target(folder, model):
    """A folder with the model's config, and with weights that nothing may read."""
    write_config(folder, model)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tiny_target() / name, folder)
    save_file({"model.mtp_layers.0.unused": torch.zeros(1)}, folder / "model.safetensors")
    return folder


def ultrachat_like(random, vocab_size, turns, scale):
    """Prompts of about 180 and 45 tokens, and replies of about 550: 1,320 in all, times `scale`."""
    lengths = [min(36 + random.lognormal(4.4, 1.1), 1900), 0, 45, 0][: 2 * turns]
    lengths[1::2] = np.clip(random.normal(550, 250, turns), 12, 1024)
    mask = [part % 2 == 1 for part, n in enumerate(lengths) for _ in range(2 + int(scale * n))]
    return Sample(random.randint(vocab_size, size=len(mask)).tolist(), mask)


@dataclass
class FullSizeRun:
    stage: Train
    context: Context
    config: Config

    @classmethod
    def make(cls, folder, model, overrides, samples, scale=1.0):
        target = write_target(Path(folder) / "target", model)
        composed = compose(*overrides, f"target.path={target}", "logger=csv")
        config = parse(Config, OmegaConf.to_container(composed, resolve=True))
        groups = ("target", "draft", "generate", "train", "trainer")
        stage = Train(**{name: getattr(config, name) for name in groups})
        replies, random = Path(folder) / "generate", np.random.RandomState(0)
        vocab_size = stage.target.shape().vocab_size
        (replies / "shards").mkdir(parents=True)
        for split, count, turns in [
            ("train", samples, 2),
            ("validation", 8, 1),
            ("held_out", 8, 1),
        ]:
            chats = [ultrachat_like(random, vocab_size, turns, scale) for _ in range(count)]
            save_samples(replies / "tokens" / f"{split}-000000.safetensors", chats, {})
            (replies / "shards" / f"{split}-000000.json").write_text("{}")
        (replies / "states.json").write_text(json.dumps({"target": "", "held_out_tokens": 512}))
        output = Path(folder) / "train"
        output.mkdir()
        context = Context(output, {"generate": replies}, Path(folder), "", lambda event: None)
        return cls(stage, context, config)

    def tokens(self, indices=None):
        """The plan's sums over some training samples; by default, over all."""
        corpus, sums = Corpus(self.context.inputs["generate"], "train"), TokenTotals()
        for index in range(len(corpus)) if indices is None else indices:
            sums.add(int(corpus.lengths[index]), int(corpus.sample(index)[1].sum()), times=1)
        return sums

    def planned(self):
        tokens = self.tokens()
        workload = Workload(int(tokens.samples), 0, tokens, TokenTotals(), TokenTotals(), tokens)
        return estimate_train(self.stage, workload, self.config.plan.device())

    def train(self, around_step_end):
        """`around_step_end(callback)` is a context manager around what follows each step."""
        after_step = TrainingCallback._after_step

        def observed(callback, trainer):
            with around_step_end(callback):
                after_step(callback, trainer)

        with (
            seeded_weights(),
            mock.patch.object(TrainingCallback, "_after_step", observed),
            # In so short a run, that validation would fall among the ordinary steps.
            mock.patch.object(DraftDataModule, "halfway_step", 0),
        ):
            self.stage.work(self.context)


@contextmanager
def seeded_weights():
    """Inside, a target is made on its device from its config, and not read from disk."""
    made, real_examine = {}, anatomy.examine

    def load(target, device):
        torch.manual_seed(0)
        config = target.full_config()
        dtype = target.saved_dtype() if target.compute_dtype() == "auto" else target.compute_dtype()
        with torch.device(device or ("cuda" if target.on_gpu() else "cpu")):
            model = anatomy.auto_class(config).from_config(
                config, dtype=dtype, attn_implementation="specflow"
            )
        made["tables"] = [
            table.weight.detach().cpu()
            for table in (model.get_input_embeddings(), model.get_output_embeddings())
        ]
        return model.eval().requires_grad_(False)

    def examine(target):
        with _disable_current_modes():  # the fake device would skip its arithmetic
            return real_examine(target)

    def load_head(target):
        config, (embedding, head) = target.text_config(), made["tables"]
        return TargetHead(config, embedding, torch.ones(config.hidden_size), head)

    with (
        mock.patch.object(runner, "load_model", load),
        mock.patch.object(runner, "examine", examine),
        mock.patch.object(anatomy, "examine", examine),
        mock.patch.object(fit, "load_head", load_head),
        # Fake tensors have no values to compare, and there are no files to compare them with.
        mock.patch.object(runner.TargetRunner, "_check_and_choose_attention"),
        mock.patch.object(checks, "check_teacher"),
    ):
        yield
