import pytest

import tilert


@pytest.fixture(scope="module")
def warm_pool():
    """Keeps workers alive between Sessions, which saves starting them for each."""
    g = tilert.Graph()
    g.output(g.relu(g.input("x", (1,))))
    with tilert.Session(g, workers=1) as session:
        session.run([1.0])
        yield
