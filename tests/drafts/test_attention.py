import pytest
import torch

from specflow.drafts.nn import attention

# Two documents of 3 and 4 tokens, and runs from rows 1 and 6. A line for each query: the context,
# then the first run's own keys, and the second's.
PICTURES = {
    (1, 0, None, True): ["xx.....", "...xxxx"],
    (1, 2, None, True): ["xx..... xx ..", "...xxxx .. xx"],
    (1, 2, 3, True): [".x..... xx ..", "......x .. xx"],
    (1, 3, 2, True): ["....... .xx ...", "....... ... .xx"],
    (2, 2, None, False): ["xx..... xx ..", "xx..... xx ..", "...xxxx .. xx", "...xxxx .. xx"],
    (2, 2, 3, True): ["xx..... x. ..", ".x..... xx ..", ".....xx .. x.", "......x .. xx"],
    (3, 3, 2, False): [
        *(".x..... xx. ...", "....... xxx ...", "....... .xx ..."),
        *("......x ... xx.", "....... ... xxx", "....... ... .xx"),
    ],
}


@pytest.mark.parametrize("block", [1, 512])
@pytest.mark.parametrize(("case", "picture"), PICTURES.items(), ids=map(str, PICTURES))
def test_what_each_query_sees(monkeypatch, case, picture, block):
    monkeypatch.setattr(attention, "_BLOCK", block)
    queries, keys, window, causal = case
    size = 7 + 2 * keys
    marks = torch.eye(size)[None, :, None].expand(2, -1, -1, -1)  # each value names its place
    run_keys = marks[:, 7:].unflatten(1, (2, keys))
    query, rows = torch.zeros(2, queries, 1, size), torch.tensor([1, 6])
    seen = attention.attend_runs(query, rows, marks[:, :7], run_keys, [3, 4], window, causal)
    drawn = ["".join(".x"[int(share > 0)] for share in line) for line in seen.view(-1, size)]
    assert drawn == [line.replace(" ", "") for line in picture]


@pytest.mark.parametrize("window", [None, 4])
def test_runs_in_one_block_do_not_see_each_other(monkeypatch, window):
    torch.manual_seed(0)
    rows = torch.tensor([0, 2, 3, 8, 9, 11])
    inputs = (torch.randn(6, 3, 4, 8), rows, torch.randn(2, 12, 2, 8), torch.randn(2, 6, 3, 2, 8))
    together = attention.attend_runs(*inputs, [10, 2], window, False)
    monkeypatch.setattr(attention, "_BLOCK", 1)
    torch.testing.assert_close(together, attention.attend_runs(*inputs, [10, 2], window, False))
