import pandas as pd
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import testing
from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.reading import read_log
from jaxrl_transfer.logs.rows import LogFacts

SPEC = Spec(2, 1, 1, reward_bounds=(0, 1))
FAIR = pd.DataFrame(
    {"episode": [0, 0, 1, 1], "state": 0, "action": 0, "reward": 1.0, "next_state": 0}
).assign(terminated=[False, True, False, False])
STOPS = pd.DataFrame(
    [
        (x, *row)
        for x in range(20)
        for row in [(0, 0, 1, 0, False)] * (x % 3) + [(0, 0, 1, 1, True)]
    ],
    columns=FAIR.columns,
)


def check(log, **settings):
    LogFacts.of(read_log(log), False).check(jt.make_learner("certify", **settings), SPEC)


@pytest.mark.parametrize(
    "log, cause",
    [
        (FAIR.assign(sample_weight=2), "weighted"),
        (FAIR.drop(columns="next_state"), "overstates endings"),
        (STOPS.drop(columns="terminated"), "its endings are inferred"),
    ],
)
def test_a_source_that_is_no_fair_sample_is_refused_only_if_it_would_be_used(log, cause):
    with pytest.raises(UserError, match=cause):
        check(log, separation=0.5)
    check(log)
    check(FAIR, separation=0.5)


def test_a_reward_in_a_row_that_is_left_out_is_refused():
    with pytest.raises(UserError, match=r"reward of 1\.5"):
        check(FAIR.drop(columns="next_state").assign(reward=[0, 1, 1, 1.5]))


def test_a_run_names_a_reward_that_merging_would_hide():
    log = pd.DataFrame({"state": 0, "action": 0, "reward": [0.5] * 99 + [1.1], "next_state": 0})
    learner, source = jt.make_learner("certify"), jt.make_source("logs", logs=[log])
    with pytest.raises(UserError, match=r"reward of 1\.1"):
        jt.run(learner, testing.tiny_task(), source, episodes=1)
