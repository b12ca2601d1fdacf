"""Make a run's forecast: choose the acceptance and the traffic to assume, and put a price on it."""

from specflow.base.acceptance import PREDICTED_DEPTH, length_with
from specflow.base.errors import UserError
from specflow.base.hardware import gpus
from specflow.drafts.config import Method
from specflow.drafts.dflash.config import DFlash
from specflow.drafts.dspark.config import DSpark
from specflow.drafts.eagle3.config import Eagle3
from specflow.evaluation.forecast import (
    Acceptance,
    Cell,
    Forecast,
    fastest,
    forecast_cell,
    last_gaining_load,
)
from specflow.evaluation.roofline import Roofline, Traffic
from specflow.flow.plan import Plan
from specflow.planning.budget import Budget
from specflow.planning.config import Planning
from specflow.stages import Evaluate, Train
from specflow.target.config import Target

# DeepSpec's drafts for Qwen3-4B, with their acceptance lengths on MT-Bench and on GSM8K, from
# Table 1 of the DSpark paper. They are for 7 draft tokens, and a temperature of 1.
_PUBLISHED_TOKENS = 7
_PUBLISHED: dict[str, tuple[Method, float, float]] = {
    "eagle3": (Eagle3(), 2.39, 5.14),
    "dflash": (DFlash(num_layers=5, vocab_size=None), 3.07, 5.40),
    "dspark": (DSpark(num_layers=5, vocab_size=None, block_size=7), 3.64, 6.11),
}
_RELATIVES = {"peagle": "eagle3", "mtp": "eagle3", "dflash2": "dflash"}  # whose figures stand in


def make_forecast(
    target: Target,
    method: Method,
    draft_tokens: int,
    plan: Plan,
    budget: Budget,
    settings: Planning,
) -> Forecast | None:
    """Return None if nothing says what the draft accepts."""
    acceptance = (
        _given(settings, draft_tokens) or _measured(plan, method) or _recorded(method, target)
    )
    acceptance = acceptance or _published(_RELATIVES.get(method.name, method.name))
    if not acceptance:
        return None
    traffic = Traffic(
        prompt_tokens=settings.prompt_tokens or budget.prompt_tokens or Traffic.prompt_tokens,
        reply_tokens=settings.reply_tokens or Traffic.reply_tokens,
        tower_flops=budget.tower_flops,
    )
    device, loads = settings.device(), sorted(set(settings.concurrency))

    def cells(roofline: Roofline, acceptance: Acceptance, longest: int) -> list[Cell]:
        lengths = range(1, longest + 1)
        return [forecast_cell(roofline, acceptance, load, k) for load in loads for k in lengths]

    roofline = Roofline(target, _as_trained(plan, method), device, traffic)
    longest = max(draft_tokens, method.longest_draft(target) or PREDICTED_DEPTH)
    serving, run_cost = cells(roofline, acceptance, longest), None
    if settings.price:
        if not budget.errors:  # a run that does not fit has no cost
            run_cost = settings.price * max(len(gpus()), 1) * budget.total(plan).seconds / 3600
        for cell in serving:
            _add_saving(cell, settings.price * roofline.gpus, run_cost)
    algorithms = {}
    for name, (draft, *_) in _PUBLISHED.items():
        theirs, published = Roofline(target, draft, device, traffic), _published(name)
        assert published
        algorithms[name] = fastest(cells(theirs, published, _PUBLISHED_TOKENS))
    lengths = {tokens: length_with(tokens, acceptance.lengths) for tokens in range(1, longest + 1)}
    assumptions = [
        f"vLLM serves one copy of the target on {roofline.gpus} x {device.name}.",
        f"A request has a prompt of {traffic.prompt_tokens:,.0f} tokens (plan.prompt_tokens), and "
        f"a reply of {traffic.reply_tokens:,.0f} (plan.reply_tokens).",
        f"The acceptance length is {acceptance.source}.",
    ]
    if loads[-1] > roofline.capacity(has_draft=True):
        held = roofline.capacity(has_draft=True)
        assumptions.append(f"The KV cache holds {held:.0f} requests, and further ones wait.")
    if not gpus():
        assumptions.append("The forecast is fitted to GPUs. Name one, as with plan.gpu=h100.")
    return Forecast(
        serving=serving,
        best=fastest(serving),
        turn_off_above=last_gaining_load(roofline, lengths),
        algorithms=algorithms,
        serving_gpus=roofline.gpus,
        serving_assumptions=assumptions,
        run_cost=run_cost,
    )


def _add_saving(cell: Cell, price_per_hour: float, run_cost: float | None) -> None:
    seconds_saved = 1 / cell.baseline_tokens_per_second - 1 / cell.tokens_per_second  # by a token
    saving = price_per_hour * seconds_saved / 3600
    cell.saving_per_million_tokens = 1e6 * saving
    cell.tokens_to_pay_back = run_cost / saving if run_cost is not None and saving > 0 else None


def _given(settings: Planning, draft_tokens: int) -> Acceptance | None:
    if not settings.acceptance:
        return None
    if settings.acceptance > draft_tokens + 1:
        raise UserError(
            f"plan.acceptance={settings.acceptance:g} is more than a step with {draft_tokens} "
            "draft tokens can give. Set eval.num_draft_tokens to the number that it is for."
        )
    source = f"{settings.acceptance:g} with {draft_tokens} draft tokens (plan.acceptance)"
    return Acceptance({draft_tokens: settings.acceptance}, source)


def _measured(plan: Plan, method: Method) -> Acceptance | None:
    """What the store has on this run's own draft. An engine's figure comes before training's."""
    for step in reversed(plan.values()):
        manifest = step.artifact and step.artifact.manifest()
        is_own = isinstance(step.stage, Evaluate | Train) and step.stage.draft.path == method.path
        if manifest and is_own:
            return _from_metrics(manifest["metrics"], f"as {step.name} found")
    return None


def _as_trained(plan: Plan, method: Method) -> Method:
    """Give a new draft the vocabulary that its training chose, if that has run."""
    for step in plan.values():
        manifest = isinstance(step.stage, Train) and step.artifact and step.artifact.manifest()
        if manifest and "vocab_size" in manifest["metrics"]:
            return method.model_copy(update={"vocab_size": manifest["metrics"]["vocab_size"]})
    return method


def _recorded(method: Method, target: Target) -> Acceptance | None:
    if not (method.is_trained and method.path):
        return None
    return _from_metrics(method.trained().header(target).about, "as draft.path records")


def _from_metrics(metrics: dict, origin: str) -> Acceptance | None:
    length, tokens = metrics.get("acceptance_length"), metrics.get("num_draft_tokens")
    if not (length and tokens):
        return None
    by_tokens = metrics.get("acceptance_by_draft_tokens") or {tokens: length}
    lengths = {int(count): each for count, each in by_tokens.items()}
    return Acceptance(lengths, f"{length:.2f} with {tokens} draft tokens, {origin}")


def _published(name: str) -> Acceptance | None:
    if name not in _PUBLISHED:
        return None
    _, on_chat, on_maths = _PUBLISHED[name]
    source = (
        f"from {on_chat} on chat to {on_maths} on maths with {_PUBLISHED_TOKENS} draft tokens, as "
        f"published for DeepSpec's {name}. A short run reaches less: set plan.acceptance"
    )
    return Acceptance.between(_PUBLISHED_TOKENS, on_chat, on_maths, source)
