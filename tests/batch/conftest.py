import pytest

from tests.batch.problems import build_model


@pytest.fixture(scope="package")
def model():
    return build_model()
