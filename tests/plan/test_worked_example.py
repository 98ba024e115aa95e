"""The example of 24 samples, with which plan/ begins, gives what it shows."""

import doctest

from shardpipe import plan


def test_every_step_of_the_example_is_as_shown():
    failed, attempted = doctest.testmod(plan)
    assert attempted and not failed
