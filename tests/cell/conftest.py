import pytest

from tests.notebook_shell import open_notebook


@pytest.fixture
def notebook():
    with open_notebook() as notebook:
        notebook.run("x, b = torch.randn(4, 8), torch.randn(8)\nmodel = nn.Sequential(nn.Linear(8, 8), nn.ReLU())")
        yield notebook
