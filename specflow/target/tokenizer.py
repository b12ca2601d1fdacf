"""The target's tokenizer, with the tokens that end a reply and the length of its context."""

from specflow.base.errors import UserError, first_line
from specflow.target.config import Target


class TargetTokenizer:
    def __init__(self, target: Target) -> None:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(target.path, **target.loading_options())
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load {target.path}'s tokenizer: {first_line(error)}") from None
        config = target.read_file("config.json")
        self.context: int = config.get("text_config", config).get("max_position_embeddings", 2**31)
        stops = {self.tokenizer.eos_token_id}
        for source in (config, target.read_file("generation_config.json")):
            listed = source.get("eos_token_id")
            stops.update(listed if isinstance(listed, list) else [listed])
        self.stop_ids: list[int] = sorted(stops - {None})

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: list[int], special: bool = True) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))
