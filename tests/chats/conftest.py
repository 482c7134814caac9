import json

import pytest

import lorakit


@pytest.fixture
def save(tmp_path):
    def save(content, name="export"):
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def facts(tiny):
    """What `preview` says of a chat: its apps, chats, conversations and time span."""
    return lambda path: lorakit.preview(path, model={"name": tiny}).chat
