"""Targets with a given chat template, and what the tests know of the real templates."""

import json
import re
import shutil
from itertools import groupby

from transformers import AutoTokenizer

from specflow.target.config import Target

# Each template's tokens that end a turn, and what it makes the model write before its content.
REAL = {
    "Qwen-Qwen2.5-7B-Instruct": (["<|im_end|>"], ""),
    "Qwen-Qwen3-0.6B": (["<|im_end|>"], "<think>\n\n</think>\n\n"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": (["<｜end▁of▁sentence｜>"], "\n</think>\n\n"),
    "google-gemma-2-2b-it": (["<end_of_turn>"], ""),
    "meta-llama-Llama-3.1-8B-Instruct": (["<|eot_id|>", "<|eom_id|>"], ""),
    "mistralai-Mistral-Nemo-Instruct-2407": (["</s>"], ""),
    "openai-gpt-oss-120b": (["<|return|>", "<|call|>"], "<|channel|>final<|message|>"),
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"q": 1}},
}
PARAMETERS = {"type": "object", "properties": {"q": {"type": "integer", "description": "What"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "Find", "parameters": PARAMETERS},
    }
]


def target_with(tiny, folder, text, stops=("<|im_end|>",), special=(), **options):
    folder = shutil.copytree(tiny.path, folder / "target")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    markers = re.findall(r"<[|｜][^|｜ ]+[|｜]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", text)
    tokenizer.add_tokens(sorted({*markers, *stops, *special}), special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = stops[0], text
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(list(stops))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return Target(path=str(folder), template_options=options)


def supervised(template, conversation, max_length=10**6):
    return [
        template.decode([token for token, _ in run])
        for sample in template.transcript(conversation, max_length).samples
        for on, run in groupby(zip(sample.tokens, sample.mask, strict=True), lambda pair: pair[1])
        if on
    ]
