"""What a Session loads in order to run."""

from tests.hosts.programs import printed, source


def test_the_pool_is_imported_only_when_a_plan_wants_workers():
    text = """
    def has_pool():
        return any(name.startswith("tilert.pool") for name in sys.modules)

    with tilert.Session(g, workers=0) as session:
        session.plan(), session.profile([1.0, 2.0], runs=1)
        print(works(session))
    print(has_pool())
    with tilert.Session(g, workers=1) as session:
        print(works(session), has_pool())
    """
    assert printed("-c", source(text)).split() == ["True", "False", "True", "True"]
