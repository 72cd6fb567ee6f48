import pytest

from tests.model.text.text_probe import start_probe


@pytest.fixture
def probe():
    with start_probe() as running:
        yield running
