"""A draft is trained on plain positions, so no export may ask an engine for the target's M-RoPE."""

import json
from dataclasses import replace

import pytest

from specflow.drafts.eagle3.config import Eagle3
from specflow.formats import FORMATS, Export
from specflow.target.config import Target
from tests.images.targets import qwen3_vl


@pytest.mark.parametrize("name", ["speculators", "specflow", "sglang"])
def test_no_export_inherits_the_targets_kind_of_rope(tmp_path, name):
    file = qwen3_vl(tmp_path / "target") / "config.json"
    config = json.loads(file.read_text())
    assert config["text_config"]["rope_parameters"]["mrope_interleaved"]
    config["text_config"]["rope_parameters"]["partial_rotary_factor"] = 0.5  # as in Qwen3.5
    file.write_text(json.dumps(config))
    target, algorithm = Target(path=str(file.parent), device="cpu").resolve(), Eagle3()
    about = {"target": target.path, "architectures": config["architectures"]}
    header = replace(algorithm.header(target), about=about)
    draft = algorithm.build(header.architecture)
    export = Export(algorithm, header, draft.export(draft.state_dict()), target)
    FORMATS[name].write(tmp_path / "draft", export)

    written = (tmp_path / "draft" / "config.json").read_text()
    assert '"rope_theta": 50000.0' in written
    for key in ("mrope_section", "mrope_interleaved", "partial_rotary_factor"):
        assert key not in written
