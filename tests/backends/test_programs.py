"""Each back end gives the bits of program/evaluate.py, on random programs in random layouts."""

import importlib

import pytest
from random_programs import check, random_case

from hf_fastnorm.errors import BackendFailure, Declined

BATCHES = 8
PROGRAMS_IN_A_BATCH = {"cpu": 60, "cuda": 12}  # a GPU's back ends compile each one


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs_equal_their_evaluation(target, batch):
    device, name = target
    backend = importlib.import_module(f"hf_fastnorm.backends.{name}")
    seeds = range(batch, BATCHES * PROGRAMS_IN_A_BATCH[device], BATCHES)
    faults, refusals = [], []
    for seed in seeds:
        try:
            check(backend, random_case(seed, device, backend.supports))
        except (AssertionError, BackendFailure) as fault:
            faults.append(f"seed {seed}: {fault}")
        except Declined as refusal:
            refusals.append(f"seed {seed}: {refusal}")
    assert not faults, "\n\n".join(faults)
    assert len(refusals) <= len(seeds) // 3, "\n".join(refusals)
