import pytest

from jaxrl_transfer import make_learner, testing

SETTINGS = {"bpi-ucbvi": {}, "reward-free": {}, "hysrl": {"identification_scale": 1e-7}}


@pytest.fixture(scope="module", params=SETTINGS)
def trial(request):
    return testing.Trial(make_learner(request.param, **SETTINGS[request.param]), episodes=3000)


@pytest.mark.parametrize("check", testing.CHECKS)
def test_contract(trial, check):
    check(trial)
