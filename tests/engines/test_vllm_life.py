"""Our backend through a worker's life: loads, refits, reloads, sleep, saves and rebalancing."""

import collections
import json

import pytest

from fi_compat.versions import NEWEST

pytestmark = pytest.mark.usefixtures("_as_a_backend")

KINDS = "block", "static", "nvfp4", "interleaved"
ANYWHERE = {"load", "start_on_dummies", "refit", "refit_a_part", "sleep", "checksum"}
IN_PLACE = {"copy_raw", "write_to_an_old_state_dict", "assign", "save_and_load"}
RELOADS = {"reload directly", "reload layerwise"}


@pytest.fixture
def live(run_engine, version, level, tmp_path):
    """Return how often each step was taken. The script itself holds every row to the oracle."""

    def backend_for(kind):
        if kind != "interleaved" or version == str(NEWEST):
            return "trtllm"
        return "triton" if level == "hopper" else "reference"

    def live(kinds, ranks=1, rounds=1, eplb=(None,), backend=None):
        lives = [{"kind": kind, "eplb": mode} for kind in kinds for mode in eplb]
        for seed, each in enumerate(lives):
            each |= {"seed": seed, "backend": backend or backend_for(each["kind"])}
        job = {"lives": lives, "ranks": ranks, "rounds": rounds}
        assert run_engine("run_vllm_life", job, FI_COMPAT_PLUGIN="backend").returncode == 0
        done = collections.Counter()
        for rank in range(ranks):
            outcomes = json.loads((tmp_path / f"rank-{rank}.json").read_text())
            print(*outcomes, sep="\n")
            assert [each["backend"] for each in outcomes] == [each["backend"] for each in lives]
            for each in outcomes:
                done.update(each["done"])
        return done

    return live


@pytest.mark.usefixtures("_on_a_cpu")
def test_a_short_life_on_two_ranks(live):
    done = live(["block"], ranks=2, eplb=["sync"])
    assert done.keys() >= ANYWHERE | {"rebalance"}


@pytest.mark.thorough
def test_on_one_rank(live):
    done = live(KINDS, rounds=3)
    assert done.keys() >= ANYWHERE | IN_PLACE | RELOADS | {"reload_by_plan", "refit_badly"}


@pytest.mark.thorough
def test_on_triton(live, level):
    if level != "hopper":
        pytest.skip("needs a GPU")
    done = live(KINDS, rounds=3, backend="triton")
    assert done.keys() >= ANYWHERE | IN_PLACE | RELOADS | {"reload_by_plan", "refit_badly"}


@pytest.mark.thorough
@pytest.mark.usefixtures("_on_a_cpu")
def test_on_two_ranks(live):
    done = live(KINDS, ranks=2, eplb=[None, "sync", "async"])
    assert done.keys() >= ANYWHERE | IN_PLACE | RELOADS | {"rebalance"}
    assert done.keys() >= {"save refused", "copy refused"}
