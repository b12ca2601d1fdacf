"""Tiny vision-language targets around the debug target's text model, and rows for them."""

import io
import json
import os
import random
import sys
from pathlib import Path

import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file

from specflow.base.images import data_url
from specflow.target.tiny import tiny_target

# Qwen's processors and vLLM's own vision towers need torchvision. `make test` lays it out apart,
# because every import of Transformers would be slower beside it.
_PATHS = [os.environ.get("PYTHONPATH"), str(Path(sys.prefix) / "torchvision")]
TORCHVISION_ENV = {"PYTHONPATH": os.pathsep.join(filter(None, _PATHS))}
_TOWER = {"hidden_size": 64, "intermediate_size": 128}


def _template(image):
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ part.text }}{% else %}" + image + "{% endif %}"
        "{% endfor %}{% endif %}"
    )
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + parts + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _tokenizer(image, **special):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_target(), extra_special_tokens=special)
    tokenizer.chat_template = _template(image)
    return tokenizer


def _text_config(**changes):
    config = json.loads((tiny_target() / "config.json").read_text())
    del config["architectures"], config["model_type"]
    return config | changes


def _save(model, folder, projectors):
    """Give it the debug target's weights, and image embeddings that are as large as a token's."""
    weights = load_file(tiny_target() / "model.safetensors")
    model.lm_head.load_state_dict({"weight": weights.pop("lm_head.weight")})
    weights = {name.removeprefix("model."): weight for name, weight in weights.items()}
    assert not model.model.language_model.load_state_dict(weights, strict=False).unexpected_keys
    for projector in projectors:
        torch.nn.init.normal_(projector.weight, std=1.5)
    model.save_pretrained(folder)


def llava(folder):
    """Every image is 16 tokens."""
    torch.manual_seed(0)
    tokenizer = _tokenizer("<image>", image_token="<image>")
    tower = hf.CLIPVisionConfig(
        **_TOWER, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8
    )
    config = hf.LlavaConfig(
        vision_config=tower,
        text_config=hf.LlamaConfig(**_text_config()),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=16,
        tie_word_embeddings=False,
    )
    model = hf.LlavaForConditionalGeneration(config)
    _save(model, folder, [model.model.multi_modal_projector.linear_2])
    # vLLM wants the tower's names as published checkpoints have them.
    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight
        for name, weight in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    return folder


def qwen3_vl(folder):
    """It has M-RoPE, DeepStack features in its layers 1 and 2, and 4 to 16 tokens for an image."""
    torch.manual_seed(0)
    special = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    tokenizer = _tokenizer("<|vision_start|><|image_pad|><|vision_end|>", **special)
    tokenizer.save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 50000.0}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    tower = {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 64}
    config = hf.Qwen3VLConfig(
        text_config=_text_config(rope_parameters=rope),
        vision_config=_TOWER | tower | {"deepstack_visual_indexes": [0, 1]},
        tie_word_embeddings=False,
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in special},
    )
    model = hf.Qwen3VLForConditionalGeneration(config)
    mergers = [model.model.visual.merger, *model.model.visual.deepstack_merger_list]
    _save(model, folder, [merger.linear_fc2 for merger in mergers])
    common = {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}, "patch_size": 16}
    common |= {"temporal_patch_size": 2, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    common |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for name, processor in {
        "preprocessor_config.json": {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_preprocessor_config.json": {"video_processor_type": "Qwen3VLVideoProcessor"},
    }.items():
        (folder / name).write_text(json.dumps(common | processor))
    return folder


def picture(seed):
    """Coloured blocks, in one of several sizes, and partly transparent."""
    chance = random.Random(seed)
    size = chance.choice([(64, 64), (96, 64), (70, 130)])
    content = io.BytesIO()
    Image.frombytes("RGBA", (3, 3), chance.randbytes(36)).resize(size).save(content, "PNG")
    return data_url(content.getvalue())


def question(text, *images):
    """A user's message. Each image is an (offset, seed)."""
    message = {"role": "user", "content": text}
    pictures = [{"offset": offset, "url": picture(seed)} for offset, seed in images]
    return message | ({"images": pictures} if images else {})


def write_rows(file, count):
    """Most ask the same of another image. Some have two images, a second turn, or text alone."""
    rows = []
    for number in range(count):
        first, second = (
            {"type": "image_url", "image_url": {"url": picture(seed)}}
            for seed in (number, count + number)
        )
        text = {"type": "text", "text": "What is this?"}
        turns = [
            [[first, text]],
            [[text, first]],
            [[first, text, second]],
            [[first, text], [second, text]],
            [f"What is {number}?"],
        ][number % 5]
        messages = []
        for content in turns:
            messages += [
                {"role": "user", "content": content},
                {"role": "assistant", "content": "?"},
            ]
        rows.append(json.dumps({"messages": messages[:-1]}))
    file.write_text("\n".join(rows))
    return file
