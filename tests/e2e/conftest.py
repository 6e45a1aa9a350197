from contextlib import ExitStack

import pytest

from fakes import Fake
from gateway import Gateway


@pytest.fixture
def own():
    """Takes charge of a context manager until the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def fake(own):
    return lambda *args, **kwargs: own(Fake(*args, **kwargs))


@pytest.fixture
def gateway(own):
    return lambda *args, **kwargs: own(Gateway(*args, **kwargs))
