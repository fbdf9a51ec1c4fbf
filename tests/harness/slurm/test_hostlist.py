import pytest

from servegate.node.hostlist import hostnames


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        (None, ""),
        ("gpu[08-10,12],login1", "gpu08 gpu09 gpu10 gpu12 login1"),
        ("r[1-2]n[9-10]", "r1n9 r1n10 r2n9 r2n10"),
        ("n[3-1],n[a],n[1", "n[3-1] n[a] n[1"),
    ],
)
def test_ranges_are_expanded_and_nonsense_stays_as_it_is(hosts, names):
    assert hostnames(hosts) == set(names.split())
