"""Lends the global generators to a transform, and gives them back as they were."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_turn = threading.RLock()  # loaders on several threads share the generators


@contextmanager
def borrowed_generators() -> Iterator[None]:
    with _turn:
        python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)


def seed_generators(seed: int) -> None:
    """All three are Mersenne Twisters, so each gets other words: the same would draw the same."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too


def _unlock() -> None:
    """In a forked child, where the thread that held the lock does not exist."""
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_unlock)
