"""Swaps a draft into a running server, and takes it out again unless the counters confirm it."""

from collections.abc import Callable
from dataclasses import dataclass

from pydantic import Field, NonNegativeFloat, PositiveInt

from specflow.base.errors import UserError
from specflow.base.settings import Settings
from specflow.engines.vllm.plugin_client import DraftServer
from specflow.evaluation.counters import Counters, Prompts, probe, watch


class Confirming(Settings):
    """How long to watch a server before a swap and after it, and what fall undoes the swap."""

    steps: PositiveInt = 2000  # verification steps
    seconds: NonNegativeFloat = 30  # at most
    max_drop: float = Field(default=0.15, ge=0, le=1)  # as a share of the acceptance length


@dataclass
class Swap:
    """One attempt to put a draft into service."""

    server: DraftServer
    settings: Confirming
    say: Callable[[str], None]
    probe_prompts: Prompts = ()  # for a server without traffic

    def run(self, folder: str, draft_id: str | None) -> bool:
        """Return whether the draft has stayed in service. See `DraftServer.swap`."""
        new_id = self.server.swap(folder, draft_id, only_check=True)
        if new_id == self.server.status().draft.id:
            self.say(f"The server already drafts with the weights in {folder}.")
            return True
        before = self._observe()
        self.say(f"Acceptance length before: {before}.")
        is_confirmed = False
        try:
            is_confirmed = self._try(folder, new_id, before)
        finally:  # after an error, Ctrl-C or SIGTERM too
            if not is_confirmed:
                self.roll_back(new_id)
        return is_confirmed

    def roll_back(self, from_id: str) -> None:
        try:
            self.server.roll_back(from_id)
        except UserError as error:
            raise UserError(
                "The rollback failed, so the newer draft may be in service. `specflow status` "
                f"tells, and a restart of the server mends it.\n{error}"
            ) from None
        self.say(f"Rolled back to the draft that was read from {self.server.status().draft.name}.")

    def _try(self, folder: str, new_id: str, before: Counters) -> bool:
        self.server.swap(folder, new_id)
        self.say(f"The server now drafts with {folder}.")
        after = self._observe(only_probe=before.is_probe)
        self.say(f"Acceptance length after: {after}.")
        if after.is_probe and not before.is_probe:
            # A probe before the swap would have been counted together with the traffic.
            self.say("The traffic has stopped, so the old draft gets the probe prompts too.")
            self.server.roll_back(new_id)
            before = self._observe(only_probe=True)
            self.say(f"Acceptance length of the old draft: {before}.")
            self.server.swap(folder, new_id)
        if self.server.status().draft.id != new_id:
            raise UserError("Another swap or a restart has taken this one's place. Try again.")

        max_drop = self.settings.max_drop
        accepts_nothing = not after.accepted and max_drop < 1
        if accepts_nothing or after.acceptance_length < (1 - max_drop) * before.acceptance_length:
            self.say(f"The new draft accepts too little: the limit is a fall of {max_drop:.0%}.")
            return False
        return True

    def _observe(self, only_probe: bool = False) -> Counters:
        endpoint, settings = self.server.endpoint, self.settings
        if only_probe:
            counted = probe(endpoint, self.probe_prompts)
        else:
            counted = watch(endpoint, settings.steps, settings.seconds, self.probe_prompts)
        if not counted.steps:
            raise UserError(
                "The server verified no draft for the probe prompts, so a swap cannot be "
                "confirmed. Run this while it has traffic that it drafts for."
            )
        return counted
