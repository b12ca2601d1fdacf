"""The process that holds a vLLM engine. It uses only what vLLM 0.32 to 0.35 have in common."""

import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from specflow_channel import serve

_SECONDS_TO_SAVE = 120


class Worker:
    def load(self, arguments: dict[str, Any]) -> Iterator[Any]:
        from vllm import LLM
        from vllm.config import KVTransferConfig

        if "kv_transfer_config" in arguments:
            arguments["kv_transfer_config"] = KVTransferConfig(**arguments["kv_transfer_config"])
        self.llm = LLM(**arguments)
        self.calls, self.drafts = 0, "speculative_config" in arguments
        yield None

    def generate(self, requests: list[dict[str, Any]], at_once: int) -> Iterator[Any]:
        engine = self.llm.llm_engine
        self.calls += 1
        waiting = enumerate(requests)
        steps: dict[int, list[list[int]]] = {}  # by request, the tokens that each step added

        def submit(index: int, request: dict[str, Any]) -> None:
            prompt = {"prompt_token_ids": request["prompt"]}
            engine.add_request(f"{self.calls}.{index}", prompt, sampling(request, self.drafts))

        for item in islice(waiting, at_once):
            submit(*item)
        while engine.has_unfinished_requests():
            for output in engine.step():
                index, (reply,) = int(output.request_id.split(".")[1]), output.outputs
                if reply.token_ids:
                    steps.setdefault(index, []).append(list(reply.token_ids))
                if output.finished:
                    for item in islice(waiting, 1):
                        submit(*item)
                    own = steps.pop(index)
                    tokens = [token for step in own for token in step]
                    yield index, tokens, accepted(own, reply.spec_decode_metrics)

    def states(self, sequences: list[list[int]]) -> Iterator[str]:
        """Yields the file of each sequence's hidden states, in order, once it is written."""
        from vllm import SamplingParams

        engine = self.llm.llm_engine
        self.calls += 1
        names = [f"{self.calls}.{index}" for index in range(len(sequences))]
        for name, tokens in zip(names, sequences, strict=True):
            parameters = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
            engine.add_request(name, {"prompt_token_ids": tokens}, parameters)
        files: dict[str, Path] = {}
        for name in names:
            deadline = time.monotonic() + _SECONDS_TO_SAVE
            # States are saved in the step after their request's last.
            while not (name in files and files[name].exists()):
                if engine.has_unfinished_requests():
                    deadline = time.monotonic() + _SECONDS_TO_SAVE
                elif time.monotonic() > deadline:
                    raise TimeoutError("the engine did not save the hidden states")
                else:
                    time.sleep(0.001)  # the threads that write need the interpreter
                for output in engine.step():
                    if output.finished:
                        files[output.request_id] = Path(
                            output.kv_transfer_params["hidden_states_path"]
                        )
            yield str(files.pop(name))

    def margin(self, tokens: list[int]) -> Iterator[float]:
        from vllm import SamplingParams

        parameters = SamplingParams(max_tokens=1, temperature=0, logprobs=2, detokenize=False)
        (output,) = self.llm.generate({"prompt_token_ids": tokens}, parameters, use_tqdm=False)
        values = sorted(entry.logprob for entry in output.outputs[0].logprobs[0].values())
        yield values[-1] - values[-2]


def sampling(request: dict[str, Any], by_step: bool) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    grammar = request["grammar"]
    form = {"json" if grammar.startswith("{") else "grammar": grammar} if grammar else None
    return SamplingParams(
        max_tokens=request["max_new_tokens"],
        stop_token_ids=request["stop_ids"],
        ignore_eos=True,  # the request names every token that stops it
        temperature=request["temperature"],
        top_k=request["top_k"],
        top_p=request["top_p"],
        seed=request["seed"] if request["temperature"] else None,
        structured_outputs=StructuredOutputsParams(**form) if form else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA if by_step else RequestOutputKind.FINAL_ONLY,
    )


def accepted(steps: list[list[int]], counters: Any) -> list[int]:
    """Draft tokens per step, from what each step added.

    vLLM's counters leave out steps whose draft was empty or trimmed away by a grammar, which
    inflates acceptance. Where they have every step, they also know what the length limit cut off.
    """
    seen = [len(step) - 1 for step in steps[1:]]
    counted = list(counters.per_step_accepted) if counters else []
    return counted if len(counted) == len(seen) else seen


if __name__ == "__main__":
    serve(Worker())
