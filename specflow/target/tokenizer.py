"""The target's tokenizer, with the tokens that end a reply and the length of its context."""

from specflow.base.errors import UserError, first_line
from specflow.target.config import Target


class TargetTokenizer:
    """Turns text into the target's tokens and back, exactly, and adds no token by itself."""

    def __init__(self, target: Target) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(target.path, **target.loading_options())
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load {target.path}'s tokenizer: {first_line(error)}") from None
        config = target.read_file("config.json")
        text_config = config.get("text_config", config)
        # The most tokens that a prompt and its reply can have together.
        self.context: int = text_config.get("max_position_embeddings", 2**31)

        # Chat models name their end-of-turn token in any of three places.
        stop_ids = {self.tokenizer.eos_token_id}
        for source in (config, target.read_file("generation_config.json")):
            eos_ids = source.get("eos_token_id")
            stop_ids.update(eos_ids if isinstance(eos_ids, list) else [eos_ids])
        self.stop_ids: list[int] = sorted(stop_ids - {None})

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int], special: bool = True) -> str:
        """The text of `tokens`. `special` says whether it shows special tokens."""
        text = self.tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return str(text)
