import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from specflow.formats import gguf


@pytest.fixture(scope="module")
def eagle3_server():
    return os.environ.get("SPECFLOW_TEST_EAGLE3_SERVER") or pytest.skip("`make test-llamacpp`")


@pytest.fixture(scope="module")
def tiny_gguf(tiny, tmp_path_factory):
    """llama.cpp's converter knows no such tokenizer."""
    path = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    weights = load_file(Path(tiny.path, "model.safetensors"))
    writer = gguf.start_file(path, "llama", tiny.read_file("config.json"), tiny)
    gguf.finish_file(writer, {k.removeprefix("model."): v for k, v in weights.items()}, 32)
    return path
