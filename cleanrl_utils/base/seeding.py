"""Seeds for each purpose, and the state of the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

TRAINING, EVALUATION, RANKS = 0, 1, 2


def env_seeds(seed: int, count: int, purpose: int = TRAINING, step: int = 0) -> list[int]:
    """Seeds for `count` environments or episodes. With `seed + index`, runs 1 and 2 would share all but one."""
    words = np.random.SeedSequence(seed, spawn_key=(purpose, step)).generate_state(count)
    return (words >> 1).tolist()  # some simulators take a signed 32-bit seed


def rank_seed(seed: int, rank: int, step: int = 0) -> int:
    """For the global generators of one process of a run, so that each draws its own noise."""
    return env_seeds(seed, rank + 1, RANKS, step)[rank] if rank else seed


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_states() -> dict[str, Any]:
    _, keys, *position = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [torch.from_numpy(np.asarray(keys, np.int64)), *position],
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "mps": [torch.mps.get_rng_state()] if torch.mps.device_count() else [],
    }


def set_random_states(states: dict[str, Any]) -> None:
    keys, *position = states["numpy"]
    random.setstate(states["python"])
    np.random.set_state(("MT19937", keys.numpy().astype(np.uint32), *position))  # type: ignore[arg-type]
    torch.set_rng_state(states["torch"])
    for index, state in enumerate(states["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(state, index)
    for state in states["mps"][: torch.mps.device_count()]:
        torch.mps.set_rng_state(state)


@contextmanager
def own_random_streams(seed: int) -> Iterator[None]:
    """Seed the global generators for one block, then put them back as they were."""
    states = random_states()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        set_random_states(states)
