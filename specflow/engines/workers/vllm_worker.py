"""This script holds a vLLM engine, and answers specflow's calls to it.

It uses only what all the supported releases have in common.
"""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from specflow_worker import serve

_SECONDS_TO_SAVE = 120
Prompt = tuple[list[int], list[Any]]  # its tokens, and each image's URL, start and stop


class Worker:
    """The methods that specflow can call. Each yields its answers; see `serve`."""

    def load(self, arguments: dict[str, Any], image_placeholder: int | None) -> Iterator[Any]:
        """Start the engine with these arguments of `vllm.LLM`."""
        from vllm import LLM
        from vllm.config import KVTransferConfig

        if "kv_transfer_config" in arguments:
            arguments["kv_transfer_config"] = KVTransferConfig(**arguments["kv_transfer_config"])
        self.llm = LLM(**arguments)
        self.has_draft = "speculative_config" in arguments
        self.call_number = 0  # a request's id is "CALL_NUMBER.INDEX"
        self.steps_by_request: dict[int, list[list[int]]] = {}  # the tokens that each step added
        self.image_placeholder = image_placeholder
        yield None

    def _prompt(self, tokens: list[int], images: list[Any]) -> Any:
        """Give vLLM one placeholder for each image, which it expands again, as its server does."""
        from vllm.inputs import tokens_input

        if not images:
            return tokens_input(tokens)
        from vllm.multimodal.media import ImageMediaIO

        short: list[Any] = list(tokens)
        for _, start, stop in reversed(images):
            short[start:stop] = [self.image_placeholder]
        pixels = [ImageMediaIO().load_base64("", url.partition(",")[2]) for url, _, _ in images]
        prompt = {"prompt_token_ids": short, "multi_modal_data": {"image": pixels}}
        (rendered,) = self.llm.renderer.render_cmpl([prompt])
        if rendered["prompt_token_ids"] != tokens:
            raise ValueError("it makes other tokens of an image than the target's processor does")
        return rendered

    def generate(self, requests: list[dict[str, Any]], concurrency: int) -> Iterator[Any]:
        """Yield each request's index, tokens and accepted draft tokens per step, as it finishes."""
        waiting, unfinished, free = enumerate(requests), len(requests), concurrency
        while unfinished:
            finished = list(self.advance(list(islice(waiting, free))))
            yield from finished
            free = len(finished)
            unfinished -= free

    def advance(self, joining: list[tuple[int, dict[str, Any]]]) -> Iterator[Any]:
        """Add requests with their indices, and run until some finish. Yield as `generate` does."""
        engine = self.llm.llm_engine
        self.call_number += 1
        for index, request in joining:
            prompt = self._prompt(request["prompt"], request["images"])
            parameters = sampling_params(request, report_each_step=self.has_draft)
            engine.add_request(f"{self.call_number}.{index}", prompt, parameters)
        has_finished = False
        while not has_finished:
            for output in engine.step():
                index = int(output.request_id.split(".")[1])
                (reply,) = output.outputs
                if reply.token_ids:
                    self.steps_by_request.setdefault(index, []).append(list(reply.token_ids))
                if output.finished:
                    has_finished = True
                    steps = self.steps_by_request.pop(index)
                    tokens = [token for step in steps for token in step]
                    yield index, tokens, count_accepted(steps, reply.spec_decode_metrics)

    def states(self, sequences: list[Prompt]) -> Iterator[str]:
        """Yield the file of each sequence's hidden states, in order, once it is written."""
        self.call_number += 1
        prompts = {f"{self.call_number}.{index}": prompt for index, prompt in enumerate(sequences)}
        for output in self._extract(prompts):
            yield str(states_file(output))

    def probe(self, prompt: Prompt, count: int, request_id: str) -> Iterator[Any]:
        """Yield the file of the prompt's hidden states, and log-probabilities from the same pass.

        Those have a row for each token but the last: `count` pairs of a next token and its value.
        """
        (output,) = self._extract({request_id: prompt}, prompt_logprobs=count)
        rows = [
            [(token, entry.logprob) for token, entry in islice(row.items(), count)]
            for row in output.prompt_logprobs[1:]  # nothing predicts the first token
        ]
        yield str(states_file(output)), rows

    def _extract(self, prompts: dict[str, Prompt], **options: Any) -> Iterator[Any]:
        """Run prompts, given by request id. Yield their outputs in order, once states are saved."""
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        for request_id, prompt in prompts.items():
            parameters = SamplingParams(max_tokens=1, temperature=0, detokenize=False, **options)
            engine.add_request(request_id, self._prompt(*prompt), parameters)
        finished: dict[str, Any] = {}
        for request_id in prompts:
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            # States are saved in the step after their request's last, so even an idle engine steps.
            while not (request_id in finished and states_file(finished[request_id]).exists()):
                if engine.has_unfinished_requests():
                    deadline = time.monotonic() + _SECONDS_TO_SAVE
                elif time.monotonic() > deadline:
                    raise TimeoutError("the engine did not save the hidden states")
                else:
                    time.sleep(0.001)  # the threads that write the files need the GIL
                for output in engine.step():
                    if output.finished:
                        finished[output.request_id] = output
            yield finished.pop(request_id)

    def next_logits(self, prompt: Prompt, candidates: list[int]) -> Iterator[Any]:
        """Yield each candidate with its log-probability after a prompt, or else the best two."""
        from vllm import SamplingParams

        wanted = {"logprob_token_ids": candidates} if candidates else {"logprobs": 2}
        parameters = SamplingParams(max_tokens=1, temperature=0, detokenize=False, **wanted)
        (output,) = self.llm.generate(self._prompt(*prompt), parameters, use_tqdm=False)
        for token, entry in output.outputs[0].logprobs[0].items():
            yield token, entry.logprob


def states_file(output: Any) -> Path:
    return Path(output.kv_transfer_params["hidden_states_path"])


def sampling_params(request: dict[str, Any], report_each_step: bool) -> Any:
    """Translate the fields of a specflow `Request` into vLLM's `SamplingParams`."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    structured_outputs = None
    grammar = request["grammar"]
    if grammar:
        grammar_kind = "json" if grammar.startswith("{") else "grammar"
        structured_outputs = StructuredOutputsParams(**{grammar_kind: grammar})
    return SamplingParams(
        max_tokens=request["max_new_tokens"],
        stop_token_ids=request["stop_ids"],
        ignore_eos=True,  # the request names every token that stops it
        temperature=request["temperature"],
        top_k=request["top_k"],
        top_p=request["top_p"],
        seed=request["seed"] if request["temperature"] else None,
        structured_outputs=structured_outputs,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if report_each_step else RequestOutputKind.FINAL_ONLY,
    )


def count_accepted(steps: list[list[int]], counters: Any) -> list[int]:
    """Return how many draft tokens each verification step accepted, given the tokens it added.

    vLLM's counters leave out steps whose draft was empty or trimmed away by a grammar, which
    inflates acceptance. So they are used only where they have every step: then they are the better
    source, since they also count what the length limit cut off.
    """
    # The first step is the prompt's pass, and one token of each later step is the target's own.
    from_tokens = [len(step) - 1 for step in steps[1:]]
    from_counters = list(counters.per_step_accepted) if counters else []
    return from_counters if len(from_counters) == len(from_tokens) else from_tokens


if __name__ == "__main__":
    serve(Worker())
