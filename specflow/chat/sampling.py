"""Decides how a request is sampled: as the user sets, else as its row says, and else greedily."""

from dataclasses import asdict, dataclass
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from specflow.base.settings import Settings
from specflow.chat.messages import Chat

# The values at which a request's other sampling parameters do nothing, by their names in vLLM.
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0}


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters that specflow implements, as a `Request` has them."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0


GREEDY = Sampling()


def other_parameters(chat: Chat) -> dict[str, Any]:
    """Return the chat's penalties, `min_p` and `logit_bias`, which only a server implements."""
    return {name: value for name, value in chat.sampling.items() if name not in vars(GREEDY)}


class SamplingSettings(Settings):
    """A value holds for all rows. Null leaves it to each row, or to `GREEDY` if that names none."""

    temperature: NonNegativeFloat | None = None
    top_k: NonNegativeInt | None = None
    top_p: float | None = Field(default=None, gt=0, le=1)

    def sampling(self, chat: Chat | None = None) -> Sampling:
        """Return how the chat's replies are sampled or, without one, a server's defaults."""
        values = asdict(GREEDY)
        for source in (chat.sampling if chat else {}, dict(self)):
            values |= {name: source[name] for name in values if source.get(name) is not None}
        top_k = max(int(values["top_k"]), 0)  # vLLM also takes -1 for all tokens
        return Sampling(float(values["temperature"]), top_k, float(values["top_p"]))

    def sampling_error(self, chat: Chat) -> str | None:
        """Say why specflow cannot sample as the chat's request asks, if it cannot.

        A user who sets the temperature has chosen the sampling, so the row's penalties are dropped.
        """
        sampling = self.sampling(chat)
        if sampling.temperature < 0 or not 0 < sampling.top_p <= 1:
            return "its temperature is below 0, or its top_p is not above 0 and at most 1"
        if self.temperature is not None:
            return None
        for name, value in other_parameters(chat).items():
            is_neutral = value == NO_PENALTIES.get(name) or value in (None, {})
            keeps_best_token = name == "min_p" and not sampling.temperature
            if not is_neutral and not keeps_best_token:
                return (
                    f"it is sampled with {name}, which specflow does not implement. To ignore "
                    "that, set generate.temperature and eval.temperature"
                )
        return None
