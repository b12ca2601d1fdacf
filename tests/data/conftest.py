import pytest

from specflow.chat.template import ChatTemplate
from tests.data.templates import REAL, target_with


@pytest.fixture
def real(shared_data, tiny, tmp_path):
    def load(name, **options):
        text = (shared_data / "templates" / f"{name}.jinja").read_text()
        return ChatTemplate(target_with(tiny, tmp_path, text, REAL[name][0], **options))

    return load


@pytest.fixture
def made_up(tiny, tmp_path_factory):
    def load(text, **settings):
        return ChatTemplate(target_with(tiny, tmp_path_factory.mktemp("made_up"), text, **settings))

    return load
