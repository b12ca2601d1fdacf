from transformers import LlamaForCausalLM

from specflow.runtime.runner import TargetRunner


def test_no_layer_is_swapped_for_a_kernel_from_the_hub(tiny, monkeypatch):
    """Newer Transformers does that unless it is told not to, so its default is not relied on."""
    asked, load = [], LlamaForCausalLM.from_pretrained

    def note_and_load(*arguments, **options):
        asked.append(options.get("use_kernels"))
        return load(*arguments, **options)

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", note_and_load)
    TargetRunner(tiny)
    assert asked == [False]
