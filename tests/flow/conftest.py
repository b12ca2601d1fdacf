import shutil
from pathlib import Path

import pytest
import yaml

from tests.support import in_process


@pytest.fixture
def pipeline(tmp_path):
    shutil.copy(Path(__file__).with_name("toy_stages.py"), tmp_path)

    def write(stages):
        (tmp_path / "graph.yaml").write_text(yaml.safe_dump({"stages": stages}))
        return f"pipeline={tmp_path / 'graph.yaml'}"

    return write


@pytest.fixture
def go(pipeline, tmp_path):
    return lambda stages, *overrides: in_process(tmp_path, pipeline(stages), *overrides)
