"""Count a draft's weights from its settings, without building it. Imports no torch."""

from specflow.drafts.config import Algorithm
from specflow.target.config import Target


class DraftSize:
    """The parameters of one draft, which is new or is saved."""

    def __init__(self, algorithm: Algorithm, target: Target) -> None:
        shape, work = target.shape(), algorithm.work()
        vocab_size = algorithm.draft_vocab_size(shape.vocab_size)
        if algorithm.source(target):
            saved = algorithm.header(target).architecture
            vocab_size = saved["draft_vocab_size"]
            work = work._replace(
                layers=saved.get("num_hidden_layers", work.layers),
                intermediate_size=saved.get("intermediate_size"),
            )
        self.shape = shape  # the draft's layers have the target's hidden size and heads
        self.work = work
        self.vocab_size = vocab_size  # the draft's
        self.states_per_token = len(algorithm.layers(target)) + 1  # with the last state
        self.intermediate_size = work.intermediate_size or shape.intermediate_size

        # The linear layer that fuses the target's states into one.
        self.input_parameters = max(self.states_per_token - 1, 2) * shape.hidden_size**2
        # The input widths of all the layers' attention together.
        attention_width = (work.attention_inputs + work.layers - 1) * shape.hidden_size
        self.kv_parameters = attention_width * 2 * shape.kv_heads * shape.head_dim
        query = attention_width * shape.heads * shape.head_dim
        output = work.layers * shape.hidden_size * shape.heads * shape.head_dim
        mlp = 3 * work.layers * shape.hidden_size * self.intermediate_size
        self.layer_parameters = query + self.kv_parameters + output + mlp
        self.head_parameters = vocab_size * shape.hidden_size
        self.matrix_parameters = self.input_parameters + self.layer_parameters
        tables = work.token_columns * (shape.vocab_size + vocab_size)
        self.parameters = self.matrix_parameters + self.head_parameters + tables
