import pytest
import torch


@pytest.fixture(autouse=True)
def empty_dynamo_caches():
    torch.compiler.reset()
