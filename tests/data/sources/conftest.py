import pytest

from tests import reading


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def read(save):
    return lambda name, content, **keys: reading.preview(save(name, content), **keys)


@pytest.fixture
def rows(save):
    return lambda name, content, **keys: reading.rows(save(name, content), **keys)
