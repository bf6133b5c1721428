"""Every node case of ONNX's backend suite passes, unless a committed list says why it does not."""

import pytest

from tests.formats.onnx import suite
from tests.releases import needs

SHARDS = 4


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("executor", suite.EXECUTORS)
def test_each_case_passes_or_is_listed(executor, shard):
    """After adding an operator: python -m tests.formats.onnx.suite --update"""
    allowed = {name: ["unsupported"] for name in suite.listed(suite.UNSUPPORTED)}
    allowed |= {name: ["wrong", "pass"] for name in suite.listed(suite.DISPUTED)}
    surprises = []
    for name in sorted(suite.cases())[shard::SHARDS]:
        verdict, reason = suite.outcome(suite.cases()[name], suite.EXECUTORS[executor])
        if verdict not in allowed.get(name, ["pass"]):
            surprises.append(f"{name}: {verdict} {reason}")
    assert not surprises, "\n".join(surprises)


def test_the_lists_name_only_real_cases():
    needs(onnx=suite.LISTED_RELEASE)
    unsupported, disputed = (suite.listed(x).keys() for x in (suite.UNSUPPORTED, suite.DISPUTED))
    assert unsupported | disputed <= suite.cases().keys()
    assert unsupported.isdisjoint(disputed)
