"""What each host is told when their facts differ. test_hosts.py has the exchange itself, between real processes."""

import itertools

from jaxshard._loader.agreement import _differences


def test_every_host_is_told_the_first_fact_that_differs_and_a_host_with_another_value():
    for hosts in itertools.product(itertools.product(range(3), repeat=2), repeat=3):
        told = _differences(hosts)
        if len(set(hosts)) == 1:
            assert told == [None] * 3
            continue
        first = 0 if len({facts[0] for facts in hosts}) > 1 else 1
        for facts, (fact, other) in zip(hosts, told, strict=True):
            assert fact == first and hosts[other][fact] != facts[fact]
