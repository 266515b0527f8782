"""One `Space` says what a state or an action is."""

import json

import gymnasium
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from jaxrl_transfer import UserError
from jaxrl_transfer.agent.checks import checked_space
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.interop.gymnasium_spaces import state_space

SHOP = checked_space({"stock": 3, "season": ["summer", "winter"]}, "state")
CUSTOMER = checked_space({"plan": ["basic", "pro"], "spend": float}, "state")


def test_columns_go_by_name_in_any_order():
    keyed = {"season": "winter", "note": "ignored", "stock": 2}
    forms = keyed, pd.Series(keyed), (2, "winter"), "(2, winter)", 5
    assert [SHOP.encode(form, "state") for form in forms] == [5] * 5
    assert SHOP.decode(5) == {"stock": 2, "season": "winter"}
    for form in ({"spend": 7.5, "plan": "pro"}, pd.Series({"spend": 7.5, "plan": "pro"})):
        assert CUSTOMER.encode(form, "state").tolist() == [0, 1, 7.5]


@pytest.mark.parametrize(
    "element",
    [
        {"stock": 2},
        (3, "winter"),
        (1.5, "winter"),
        (2,),
        6,
        None,
        pd.Series({"a": 2, "b": "winter"}),
    ],
)
def test_what_is_not_an_element_is_refused(element):
    with pytest.raises(UserError, match="columns stock, season"):
        SHOP.encode(element, "state")


def test_a_number_must_be_finite():
    for spend in (np.nan, 1e39, "much", None):
        with pytest.raises(UserError):
            CUSTOMER.encode(("pro", spend), "state")


def test_a_new_level_has_no_effect_unless_it_is_a_known_one_misspelt():
    space = CUSTOMER.replace(coding="cells")
    assert space.features(space.encode(("trial", 2), "state")[None]).tolist() == [[0, 0, 2]]
    with pytest.raises(UserError):
        space.encode(("Pro ", 2), "state")


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 1, (2, 3)),
        spaces.Dict(b=spaces.Discrete(3, start=-1), a=spaces.Box(0, 1, (2,))),
        spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([2, 3]), spaces.Box(0, 1, ())]),
        spaces.MultiDiscrete([100] * 4),
    ],
)
def test_a_vector_is_what_gymnasium_flattens_to(space):
    space.seed(0)
    ours = Space.from_json(json.loads(json.dumps(state_space(space).to_json())))
    for element in (space.sample() for _ in range(5)):
        flat = gymnasium.spaces.flatten(space, element)
        np.testing.assert_array_equal(ours.encode(element, "state"), flat)
        np.testing.assert_array_equal(ours.encode(flat, "state"), flat)


def test_features_are_the_same_in_numpy_and_jax():
    expected = [[1, 0, 0, 1, 0], [0, 0, 1, 0, 1]]
    assert SHOP.features(np.array([0, 5])).tolist() == expected
    assert SHOP.features(jnp.array([0, 5])).tolist() == expected
