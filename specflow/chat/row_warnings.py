"""Names what can be dropped or changed in a row that is still used, and words the warnings."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any


class RowWarning(StrEnum):
    """Each value is the name of the metric that counts the rows."""

    TURN_MARKERS = "rows_with_turn_markers"
    CALL_IDS_CHANGED = "rows_with_changed_call_ids"
    SYSTEM_LEFT_OUT = "rows_losing_system_prompt"
    TOOLS_LEFT_OUT = "rows_losing_tools"
    ARGUMENTS_LEFT_OUT = "rows_losing_arguments"
    CALL_TEXT_LEFT_OUT = "rows_losing_text_beside_calls"
    REASONING_LEFT_OUT = "rows_losing_reasoning"
    DATA_CALL_KEPT = "rows_keeping_data_calls"
    INEXACT_REPLY = "rows_with_inexact_replies"
    CUT_SHORT = "rows_cut_short"
    RECORD_UNUSED = "rows_with_unused_records"


_WARNINGS = {
    RowWarning.TURN_MARKERS: (
        "In {rows}, a message's text holds some of the target's turn markers. If that text is a "
        "formatted chat, give it as messages."
    ),
    RowWarning.CALL_IDS_CHANGED: "In {rows}, tool call ids were changed to fit the chat template.",
    RowWarning.SYSTEM_LEFT_OUT: "The chat template leaves the system prompt out of {rows}.",
    RowWarning.TOOLS_LEFT_OUT: "The chat template leaves the tools' definitions out of {rows}.",
    RowWarning.ARGUMENTS_LEFT_OUT: "The chat template leaves tool calls' arguments out of {rows}.",
    RowWarning.CALL_TEXT_LEFT_OUT: (
        "The chat template leaves the text beside a tool call out of {rows}."
    ),
    RowWarning.REASONING_LEFT_OUT: (
        "The reasoning of {rows} is left out: the chat template has no place for it, or "
        "the template options leave thinking off."
    ),
    RowWarning.DATA_CALL_KEPT: (
        "In {rows}, the target did not make the call that a tool's result answers, so the chat "
        "goes on from the data's call."
    ),
    RowWarning.INEXACT_REPLY: (
        "In {rows}, the chat template writes a reply otherwise than the target did. The samples "
        "have the target's tokens; later turns and the saved chats have the template's."
    ),
    RowWarning.CUT_SHORT: (
        "In {rows}, the end of the chat was dropped: it exceeds data.max_length, or the chat "
        "template rejects it."
    ),
    RowWarning.RECORD_UNUSED: (
        "In {rows}, the server read another prompt than the target's template gives, so the "
        "recorded reply was not used. Check target.path and target.template_options."
    ),
}


def warning_metrics(counts: Mapping[str, int]) -> dict[str, Any]:
    """Return the counts that are not zero, and under `warnings` a sentence for each."""
    found = {warning: counts[warning] for warning in RowWarning if counts.get(warning)}
    warnings = [
        _WARNINGS[warning].format(rows="1 row" if rows == 1 else f"{rows} rows")
        for warning, rows in found.items()
    ]
    return {warning.value: rows for warning, rows in found.items()} | {"warnings": warnings}
