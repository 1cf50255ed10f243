import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _restored_environment():
    """A command that runs in this process sets the thread limits in the environment."""
    with mock.patch.dict(os.environ):
        yield
