"""The files of a shard, and the host memory that their states are joined in."""

import torch

from specflow.base.transfers import host_buffer
from specflow.chat.transcript import Sample
from specflow.states import files


def test_samples_are_read_back_with_each_grammar_stored_once(tmp_path):
    grammars = [None, 'root ::= "é"', 'root ::= "b"', 'root ::= "é"']
    path = tmp_path / "tokens.safetensors"
    files.save_samples(path, [Sample([1, 2], [False, True], grammar=text) for text in grammars], {})
    assert [sample.tokens for sample in files.load_samples(path)] == [[1, 2]] * 4
    with files.open_shard(path) as file:
        assert [files.read_text(file, "grammar", index) for index in range(4)] == grammars
    assert len(files.load_stored(path)["grammars"]) == len("".join(grammars[1:3]).encode())


def test_a_large_buffer_is_used_again_only_after_its_last_view_is_gone():
    shape = (9, 1 << 20)
    row = host_buffer(shape, torch.float32).fill_(1)[0]
    address = row.data_ptr()
    other = host_buffer(shape, torch.float32).fill_(2)
    assert row.eq(1).all() and other.data_ptr() != address
    del row
    assert host_buffer(shape, torch.float32).data_ptr() == address
