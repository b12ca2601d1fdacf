"""The memory that the loss takes with a large vocabulary."""

import subprocess
import sys

import pytest

MEMORY = """
import resource, torch
from specflow.drafts.draft import Guesses
from specflow.training.chunked import head_and_loss
from specflow.training.losses import kl
head, last = torch.randn(150_000, 32), torch.randn(700, 32)
features = torch.randn(2100, 32, requires_grad=True)
guesses = Guesses(features, torch.arange(700).repeat(3), None, torch.ones(2100))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
head_and_loss(guesses, head, lambda at: (last[at] @ head.T).log_softmax(-1), kl)[0].backward()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
def test_peak_memory_with_a_150k_vocabulary_is_under_half_of_one_copy_of_the_logits():
    grown = 1024 * int(subprocess.check_output([sys.executable, "-c", MEMORY]))
    assert grown < 2100 * 150_000 * 4 / 2
