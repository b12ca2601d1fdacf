"""The built-in runner against Transformers' own pass, and what it does with an image's identity."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as hf

from specflow.base.decode_requests import Request, TargetInput
from specflow.base.errors import UserError
from specflow.base.images import open_image
from specflow.chat.messages import Chat, ChatRejected, image_urls
from specflow.chat.template import ChatTemplate
from specflow.generation.backends import Backends
from specflow.generation.config import Generation
from specflow.runtime import images, runner
from specflow.states.packing import pack_tokens
from specflow.target.anatomy import examine
from specflow.target.config import Target
from tests.images.targets import llava, question

REPLY = {"role": "assistant", "content": "A cat."}
CHATS = [
    [question("What is this?", (0, 1))],
    [question("What is this?", (0, 2))],
    [question("Is this like that?", (7, 1), (17, 3))],
    [question("What is this?", (0, 1)), REPLY, question("And this?", (9, 2))],
    [question("What is a cat?")],
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return Target(path=str(llava(tmp_path_factory.mktemp("llava"))), device="cpu")


def request_for(template, messages):
    prompt = template.prompt(messages)
    return Request(prompt, 12, images=template.images(prompt, messages))


def test_replies_and_states_are_those_of_the_whole_model(target, monkeypatch):
    monkeypatch.setattr(runner, "PASS_TOKENS", 10)  # less than an image
    template = ChatTemplate(target)
    requests = [request_for(template, messages) for messages in CHATS]
    assert requests[0].prompt == requests[1].prompt
    assert requests[0].key != requests[1].key
    with Backends(target, Generation(batch_size=3), 256) as backends:
        backend = backends.writer([1, 5])
        replies = backend.write(requests, lambda: None)
        pair = backend.write(requests[:2], lambda: None)  # whose ids are one shared prefix
        inputs = [
            TargetInput(request.prompt + reply.tokens[:-1], request.images)
            for request, reply in zip(requests, replies, strict=True)
        ]
        extracted = [stored["states"] for stored in backend.states(inputs)]
    assert pair == replies[:2]
    assert not torch.allclose(pair[0].states[:30], pair[1].states[:30], atol=0.1)

    model = hf.AutoModelForImageTextToText.from_pretrained(target.path)
    processor = hf.AutoProcessor.from_pretrained(target.path)
    for messages, request, reply, states in zip(CHATS, requests, replies, extracted, strict=True):
        text = processor.apply_chat_template(
            template.form.apply(messages), add_generation_prompt=True
        )
        pixels = list(map(open_image, image_urls(messages))) or None
        own = processor(text=text, images=pixels, return_tensors="pt")
        assert own["input_ids"][0].tolist() == request.prompt
        ids = torch.tensor([request.prompt + reply.tokens[:-1]])
        output = model(ids, own.get("pixel_values"), output_hidden_states=True)
        assert output.logits[0, -12:].argmax(-1).tolist() == reply.tokens
        expected = torch.stack([output.hidden_states[layer][0] for layer in (1, 5)], dim=1)
        for ours in (reply.states, states):
            torch.testing.assert_close(ours[:, :2], expected, atol=1e-3, rtol=1e-3)


def test_an_image_is_encoded_once_in_a_process(target, monkeypatch):
    images.forget_images()
    encoded, encode = [], images.ImageEncoder._encode
    monkeypatch.setattr(
        images.ImageEncoder, "_encode", lambda self, url: encoded.append(url) or encode(self, url)
    )
    requests = [request_for(ChatTemplate(target), messages) for messages in CHATS]
    for _ in range(2):
        with Backends(target, Generation(), 256) as backends:
            backends.writer().write(requests, lambda: None)
    assert len(encoded) == len(set(encoded)) == 3 + 1  # and the probe's


def test_a_target_that_reads_images_otherwise_is_refused(target, monkeypatch):
    """As is one that attends in both directions within an image."""
    arguments = images.ImageEncoder.arguments

    def reversed_image(self, url):
        found = arguments(self, url)
        return found | {"inputs_embeds": -found["inputs_embeds"].flip(1)}

    monkeypatch.setattr(images.ImageEncoder, "arguments", reversed_image)
    with (
        pytest.raises(UserError, match="against its own pass"),
        Backends(target, Generation(), 99) as backends,
    ):
        backends.writer().write([request_for(ChatTemplate(target), CHATS[0])], lambda: None)


def test_no_sample_ends_inside_an_image_and_none_supervises_one(target):
    template, messages = ChatTemplate(target), [*CHATS[3], REPLY]
    placeholder = json.loads((target.repository().folder() / "config.json").read_text())[
        "image_token_index"
    ]
    counts = set()
    for max_length in range(20, 130):
        for sample in template.transcript(Chat(messages), max_length).samples:
            pack = pack_tokens([(0, torch.tensor(sample.tokens), torch.tensor(sample.mask))])
            pack = replace(pack, images=[template.images(sample.tokens, messages)])
            assert pack.is_image.equal(pack.tokens == placeholder)
            assert not (pack.is_image & pack.mask).any()
            counts.add(int(pack.is_image.sum()))
    assert counts == {16, 32}


def test_a_text_that_spells_the_placeholder_cannot_take_an_images_place(target):
    with pytest.raises(ChatRejected, match="it has 1 images, and its prompt has 2 times <image>"):
        ChatTemplate(target).check(Chat([question("Is <image> a tag?", (0, 1))]))


def test_an_image_in_the_middle_of_a_short_text_passes_the_templates_check(target):
    assert ChatTemplate(target).check(Chat([question("A or B", (1, 1), (6, 2))])) == set()


def test_a_wrapper_whose_tower_comes_first_is_examined(tmp_path):
    """SmolVLM's moves the embeddings to the device of its first weight."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf.Idefics3Config(vision_config=sizes, text_config=sizes).save_pretrained(tmp_path)
    assert examine(Target(path=str(tmp_path))).decoder == "model.text_model"
