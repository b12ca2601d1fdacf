from unittest import mock

from transformers import AutoModelForCausalLM

from specflow.runtime.runner import TargetRunner


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(tiny):
    with mock.patch("transformers.modeling_utils.kernelize") as swap_layers:
        TargetRunner(tiny)
        swap_layers.assert_not_called()
        AutoModelForCausalLM.from_pretrained(tiny.path)  # Transformers' default does swap them
        swap_layers.assert_called_once()
