"""A draft's attention in training, computed plainly, one run at a time."""

from itertools import accumulate

import torch


def runs(queries, keys, lengths=(150, 7, 140)):
    """Arguments for `attend_runs`."""
    torch.manual_seed(0)
    rows = (torch.rand(sum(lengths)) < 0.5).nonzero()[:, 0]
    shapes = [(len(rows), queries, 4, 16), (2, sum(lengths), 2, 16), (2, len(rows), keys, 2, 16)]
    query, context, run_keys = (torch.randn(shape, requires_grad=True) for shape in shapes)
    return query, rows, context, run_keys, lengths


def run_by_run(query, rows, context, run_keys, lengths, window, causal):
    outputs, keys = [], run_keys.shape[2]
    for run, row in enumerate(rows.tolist()):
        start = max(end for end in [0, *accumulate(lengths)] if end <= row)
        key, value = torch.cat(
            [context[:, start : row + 1], run_keys[:, run]], 1
        ).repeat_interleave(2, 2)
        places = torch.arange(start, row + 1 + keys)
        back = places[-query.shape[1] :, None] - places
        seen = (back.abs() < (window or 1000)) & ((back >= 0) | (not causal))
        scores = torch.einsum("qhd,khd->hqk", query[run], key) / 4
        shares = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", shares, value))
    return torch.stack(outputs)
