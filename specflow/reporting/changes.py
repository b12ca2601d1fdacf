"""Say why a stage has to run, by comparing it with the nearest artifact in the store."""

import json
import re
from typing import Any

from specflow.base.settings import flatten_keys
from specflow.flow.inventory import entries
from specflow.flow.manifest import Provenance, provenance_of
from specflow.flow.plan import Plan, Step, inputs_of

_MAX_CHANGES_SHOWN = 4
_MAX_VALUE_LENGTH = 60
_HASH = re.compile(r"[0-9a-f]{32}")
# The parts of a key that stand for files, and the settings that name those files.
_NAMED_BY = {
    "target.model": "target.path",
    "data.sources": "data.path",
    "eval.sources": "eval.prompts",
    "draft.checkpoint": "draft.path",
    "gate.baseline_draft.checkpoint": "gate.baseline_draft.path",
}


def reasons_to_run(plan: Plan) -> list[str]:
    """Return a line for each stage that has to run although the store has one of its kind."""
    steps = [step for step in plan.values() if step.action == "run"]
    # A stage with a `run_id` is never cached, and needs no reason.
    reasons = {
        step.name: _reason(step, plan) for step in steps if not hasattr(step.stage, "run_id")
    }
    return [f"{name} runs again: {reason}." for name, reason in reasons.items() if reason]


def _reason(step: Step, plan: Plan) -> str | None:
    assert step.artifact and step.provenance
    if step.is_forced:
        return "it is forced"
    if step.artifact.manifest():
        return None  # it stays cached if the product before it comes out as it did
    if step.artifact.path.exists():
        return "its stored result is damaged"
    if step.artifact.partial.exists():
        return "an earlier attempt did not finish"
    inputs = {role: source.name for role, source in inputs_of(step, plan).items()}
    comparisons = []
    for entry in entries(step.artifact.store, step.artifact.kind):
        if earlier := provenance_of(entry.manifest):
            changes = _changes(earlier, step.provenance)
            for role in entry.inputs | inputs:
                if entry.inputs.get(role) != inputs.get(role):
                    changes.append(f"its input {role} changed")
            comparisons.append((changes, entry))
    if not comparisons:
        return None
    changes, nearest = min(comparisons, key=lambda pair: (len(pair[0]), -pair[1].last_used))
    shown = changes[:_MAX_CHANGES_SHOWN] or ["it was forced, or an earlier release made that"]
    if len(changes) > len(shown):
        shown.append(f"and {len(changes) - len(shown)} more")
    return f"since {nearest.name}, {'; '.join(shown)}"


def _changes(earlier: Provenance, current: Provenance) -> list[str]:
    """Describe what differs between two keys. A setting that is in neither is not a reason."""
    before, after = (flatten_keys(_unwrap(record.identity)) for record in (earlier, current))
    names = [name for name in after | before if before.get(name) != after.get(name)]
    # An empty mapping that has gained an entry is told by that entry.
    names = [name for name in names if {} not in (before.get(name), after.get(name))]
    settings_before, settings_after = flatten_keys(earlier.settings), flatten_keys(current.settings)
    # With another plug-in, all its settings differ.
    swapped = [name for name in names if f"{name}._target_" in settings_before | settings_after]
    names = [name for name in names if not name.startswith(tuple(f"{s}." for s in swapped))]

    changes = ["its code changed"] if earlier.code != current.code else []
    for name in names:
        old, new = before.get(name), after.get(name)
        if name in _NAMED_BY or _HASH.search(f"{old} {new}"):
            name = _NAMED_BY.get(name, name)
            revision = name.replace(".path", ".revision")
            is_same_name = settings_before.get(name) == settings_after.get(name)
            if is_same_name and settings_after.get(revision):
                name = revision  # a model on the hub has new files
            old, new = settings_before.get(name), settings_after.get(name)
        if old != new:
            changes.append(f"{name} changed from {_show(old)} to {_show(new)}")
        elif name in settings_after:
            changes.append(f"what {name} holds, or how it is read, changed")
        else:
            changes.append(f"{name} changed")
    return list(dict.fromkeys(changes))


def _unwrap(identity: dict[str, Any]) -> dict[str, Any]:
    """Spread each plug-in, which a key has as [class, source hashes, settings], over names."""
    spread: dict[str, Any] = {}
    for name, value in identity.items():
        match value:
            case [str(class_name), list(sources), dict(settings)]:
                spread[name] = class_name.lower()
                spread |= _unwrap({f"{name}.{key}": item for key, item in settings.items()})
                spread[f"{name}.source"] = sources
            case dict():
                spread[name] = _unwrap(value)
            case _:
                spread[name] = value
    return spread


def _show(value: Any) -> str:
    text = value if isinstance(value, str) and value else json.dumps(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"…{text[-_MAX_VALUE_LENGTH:]}"
