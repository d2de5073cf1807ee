import pytest
from support.fake_ranks import runner

run = pytest.fixture(runner, name="run")
