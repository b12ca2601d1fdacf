"""An engine that measures the prompt-lookup decoding in Transformers' own `generate`.

From this folder:

    python -m specflow --config-dir conf +experiment=debug engine=transformers \
        draft=ngram draft.min_size=1

Planning imports this file, so torch and Transformers are imported only where they are used.
"""

from contextlib import contextmanager
from importlib import metadata

from specflow import Engine, Reply, Session, UserError

LIMITS = "engine=transformers decodes one request at a time, greedily and without a grammar."


class TransformersEngine(Engine):
    name = "transformers"
    counts_past_limit = False

    attention: str = "sdpa"  # a field is a setting: engine.attention=eager

    def version(self):
        return metadata.version("transformers")

    def check(self, target, method, settings):
        super().check(target, method, settings)
        if method.name != "ngram" or method.min_size != 1:
            raise UserError(
                "engine=transformers only looks up n-grams, down to single tokens. "
                "Use draft=ngram draft.min_size=1."
            )
        if settings.concurrency > 1 or settings.temperature or settings.grammar:
            raise UserError(f"{LIMITS} Use engine=torch.")

    @contextmanager
    def open(self, target, speculation, load):
        from transformers import AutoModelForCausalLM, GenerationConfig

        # `check` does not see the grammars that rows bring, or the concurrencies of pipeline=tune.
        if load.concurrency > 1 or load.grammars:
            raise UserError(f"{LIMITS} Use engine=torch.")
        model = AutoModelForCausalLM.from_pretrained(
            target.path,
            dtype=target.compute_dtype(),
            attn_implementation=self.attention,
            **target.loading_options(),
            **self.args,
        ).to("cuda" if target.on_gpu() else "cpu")
        # This also drops the sampling defaults in the model's own files.
        model.generation_config = GenerationConfig(do_sample=False)
        if speculation:
            _, longest_ngram = speculation.drafting.lookup
            model.generation_config.max_matching_ngram_size = longest_ngram
            model.generation_config.prompt_lookup_num_tokens = speculation.drafting.tokens
        session = TransformersSession(model)
        try:
            yield session
        finally:
            del session.model  # the baseline loads its own copy next


class TransformersSession(Session):
    def __init__(self, model):
        self.model = model

    def generate(self, requests, on_reply=lambda: None, concurrency=None):
        replies = []
        for request in requests:
            replies.append(self._reply(request))
            on_reply()
        return replies

    def _reply(self, request):
        import torch

        prompt = torch.tensor([request.prompt], device=self.model.device)
        recorder = StepRecorder()
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=request.max_new_tokens,
            eos_token_id=request.stop_ids or None,
            streamer=recorder,
        )
        return Reply(tokens=output[0, len(request.prompt) :].tolist(), accepted=recorder.accepted())

    def logit_margin(self, tokens):
        import torch

        with torch.no_grad():
            logits = self.model(torch.tensor([tokens], device=self.model.device)).logits
        best, second_best = logits[0, -1].topk(2).values.tolist()
        return best - second_best


class StepRecorder:
    """A streamer, to which `generate` hands the prompt and then the new tokens of each pass."""

    def __init__(self):
        self.lengths = []

    def put(self, tokens):
        self.lengths.append(tokens.numel())

    def end(self):
        pass

    def accepted(self):
        """The draft tokens of each step: all of its tokens but the last, which is the target's."""
        _, first_pass, *later_passes = self.lengths
        # Transformers drafts in the prompt's pass too, but specflow's steps begin after one token.
        step_lengths = [first_pass - 1, *later_passes]
        return [length - 1 for length in step_lengths if length > 0]
