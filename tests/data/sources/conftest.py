import pytest

from lorakit.data.sources.opening import training_sources
from lorakit.data.tally import Tally
from lorakit.recipe import DataSection


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def rows(save, tally):
    """The cells of each row of a file with this content."""

    def rows(name, content, **keys):
        [table] = training_sources(DataSection(train=save(name, content), **keys), tally)
        return [row.cells for row in table.rows(tally)]

    return rows
