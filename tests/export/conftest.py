from functools import cache

import pytest

from tests.export.bases import save_base
from tests.export.programs import Tuned


@pytest.fixture(scope="session")
def tuned(save_random_model, tmp_path_factory):
    """By a name in BASES. Each is trained once."""
    return cache(lambda name: Tuned(save_base(save_random_model, name), tmp_path_factory.mktemp("tuned")))
