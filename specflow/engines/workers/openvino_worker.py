"""This script holds an OpenVINO GenAI pipeline, and answers specflow's calls to it."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count, islice
from typing import Any

from specflow_worker import serve


class Worker:
    """The methods that specflow can call. Each yields its answers; see `serve`."""

    def load(
        self,
        target: str,
        draft: str | None,
        device: str,
        properties: dict[str, Any],
        scheduling: dict[str, Any],
        drafting: dict[str, Any],
    ) -> Iterator[None]:
        """Build the pipeline. `target` and `draft` are folders of OpenVINO IR.

        `scheduling` has fields of `SchedulerConfig`, and `drafting` fields of `GenerationConfig`.
        """
        import openvino_genai as genai

        self.target = target
        self.device = device
        self.drafting = drafting
        self.properties = properties
        self.request_ids = count()
        scheduler = genai.SchedulerConfig()
        for name, value in scheduling.items():
            setattr(scheduler, name, value)
        draft_properties: dict[str, Any] = {}
        if "max_ngram_size" in drafting:
            draft_properties["prompt_lookup"] = True
        if draft:
            draft_properties["draft_model"] = genai.draft_model(draft, device, **properties)
        self.pipeline = genai.ContinuousBatchingPipeline(
            target, scheduler, device, properties | draft_properties
        )
        yield None

    def generate(self, requests: list[dict[str, Any]], concurrency: int) -> Iterator[Any]:
        """Yield each request's index, tokens and accepted draft tokens per step, as it finishes.

        Acceptance is counted from the tokens that each step adds, since the engine's own counter
        reports too little.
        """
        import openvino_genai as genai

        waiting = enumerate(requests)
        # By request: its handle, and the tokens that each step added.
        running: dict[int, tuple[Any, list[list[int]]]] = {}
        while True:
            for index, request in islice(waiting, concurrency - len(running)):
                running[index] = (self._submit(request), [])
            if not running:
                return
            self.pipeline.step()
            for index, (handle, steps) in list(running.items()):
                new_tokens = []
                while handle.can_read():
                    for output in handle.read().values():
                        new_tokens += output.generated_ids
                if new_tokens:
                    steps.append(new_tokens)
                status = handle.get_status()
                if status == genai.GenerationStatus.IGNORED:
                    raise MemoryError("a request did not fit into the KV cache")
                if status != genai.GenerationStatus.RUNNING:
                    del running[index]
                    # The first step is the prompt's pass, and one token of each is the target's.
                    accepted = [len(step) - 1 for step in steps[1:]] if self.drafting else []
                    yield index, [token for step in steps for token in step], accepted

    def _submit(self, request: dict[str, Any]) -> Any:
        """Add a request to the pipeline, and return its handle."""
        import numpy as np
        import openvino as ov
        import openvino_genai as genai

        stop_ids = request["stop_ids"]
        options = {"max_new_tokens": request["max_new_tokens"], "ignore_eos": not stop_ids}
        if stop_ids:
            options |= {"stop_token_ids": set(stop_ids), "eos_token_id": stop_ids[0]}
        if request["temperature"]:
            options |= {
                "temperature": request["temperature"],
                "top_p": request["top_p"],
                "do_sample": True,
                "rng_seed": request["seed"],
            }
            if request["top_k"]:
                options["top_k"] = request["top_k"]
        config = genai.GenerationConfig(**options, **self.drafting)
        grammar = request["grammar"]
        if grammar:
            grammar_kind = "json_schema" if grammar.startswith("{") else "grammar"
            constraint = genai.StructuredOutputConfig(**{grammar_kind: grammar})
            config.structured_output_config = constraint
        prompt = ov.Tensor(np.array([request["prompt"]], np.int64))
        return self.pipeline.add_request(next(self.request_ids), prompt, config)

    @cached_property
    def _plain_model(self) -> Any:
        """A second copy of the target, since the pipeline gives no logits."""
        import openvino as ov

        model_file = f"{self.target}/openvino_model.xml"
        return ov.Core().compile_model(model_file, self.device, self.properties)

    def next_logits(self, prompt: tuple[list[int], Any], candidates: list[int]) -> Iterator[Any]:
        """Yield each candidate with its logit after a prompt, or else the best two."""
        import numpy as np

        tokens, _ = prompt  # it has no images
        input_ids = np.array([tokens], np.int64)
        inputs = {
            "input_ids": input_ids,
            "attention_mask": np.ones_like(input_ids),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        # A request holds the KV cache, so each call needs a new one.
        logits = self._plain_model.create_infer_request().infer(inputs)["logits"][0, -1]
        for token in candidates or logits.argsort()[-2:].tolist():
            yield token, float(logits[token])


if __name__ == "__main__":
    serve(Worker())
