"""When a draft counts as stale, on simulated requests of uneven length and difficulty."""

import numpy as np

from specflow.base.intervals import Counts
from specflow.server.freshness import Estimate, Observed, Watch, published_estimate


def requests(random, count, length, start=0):
    """Prompts' own lengths vary by 15%, as the demo's do."""
    steps = random.integers(5, 60, count)
    rates = np.clip(length * random.normal(1, 0.15, count), 1, 4) - 1
    accepted = random.binomial(3 * steps, rates / 3)
    pairs = enumerate(zip(accepted.tolist(), steps.tolist(), strict=True), start)
    return [Observed(number, Counts(*pair), 50, 50, 1) for number, pair in pairs]


def is_stale(watch, served, published):
    for request in served:
        watch.add(request.started, request)
    return bool(watch.judge(published)["stale_against"])


def test_a_fall_of_a_tenth_is_seen_and_steady_traffic_is_not():
    random, trials, false_alarms, seen = np.random.default_rng(0), 100, 0, 0
    for _ in range(trials):
        watch, published = Watch(), Estimate.of(requests(random, 64, 2.2))
        for start in range(0, 500, 50):
            false_alarms += is_stale(watch, requests(random, 50, 2.2, start), published)
        seen += is_stale(watch, requests(random, 300, 0.9 * 2.2, 500), published)
    print(f"{false_alarms} false alarms in {10 * trials} looks; {seen} of {trials} falls seen")
    assert false_alarms <= 2
    assert seen >= 0.95 * trials


def test_the_slow_end_of_a_burst_is_no_fall():
    random, watch = np.random.default_rng(0), Watch()
    burst = requests(random, 200, 2.2)
    ended = sorted(burst, key=lambda request: -request.counts.accepted / request.counts.steps)
    assert not is_stale(watch, ended, published=Estimate.of(burst))


def test_it_takes_evidence_and_forgets_another_drafts():
    random, watch, published = np.random.default_rng(0), Watch(), Estimate(2.2, 0.04)
    for request in requests(random, 500, 1.2):
        watch.add(7, request)  # one prompt, again and again
    assert not is_stale(watch, requests(random, 20, 1.2, 500), published)
    assert is_stale(watch, requests(random, 100, 1.2, 600), published)
    assert not is_stale(watch, requests(random, 32, 2.6, 700), published)  # the traffic is back
    watch.forget_before(1000)
    assert watch.judge(published) == {
        "prompts": 0,
        "acceptance_length": None,
        "stale_against": None,
    }


def test_the_published_figure_is_for_the_servers_draft_length():
    about = {"acceptance_length": 2.0, "num_draft_tokens": 3}
    assert [published_estimate(about, tokens) for tokens in (3, 5)] == [(2.0, 0.08), None]
    about |= {"acceptance_by_draft_tokens": {"5": 2.5}, "acceptance_interval": [1.75, 2.25]}
    assert published_estimate(about, 5) == (2.5, 2.5 / 16)
    assert published_estimate({}, 3) is None
