"""The baseline: fitted Q iteration with scikit-learn's boosted trees."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

threadpool_limits(1)  # on logs this small, threads only wait for each other

SETTINGS = {"max_iter": 40, "learning_rate": 0.15, "max_depth": 4, "min_samples_leaf": 20}


def boosted_policy(problem, log):
    """A policy as `Problem.value` takes it, which keeps to the actions that the log has."""
    columns, action = list(problem.columns), pd.Index(problem.actions).get_indexer(log["action"])
    levels = {x: log[x].unique() for x in log[columns].select_dtypes(exclude="number")}
    is_category, tried = [x in levels for x in columns] + [True], np.unique(action)

    def coded(states):
        codes = {x: pd.Index(known).get_indexer(states[x]) for x, known in levels.items()}
        return states.assign(**codes).to_numpy(float)

    def values(model, cells):
        return np.column_stack([model.predict(np.c_[cells, np.full(len(cells), x)]) for x in tried])

    now = np.c_[coded(log[columns]), action]
    following = coded(log[[f"next_{x}" for x in columns]].set_axis(columns, axis=1))
    models, labels = [], log["reward"]
    for _ in range(problem.horizon):
        if models:
            labels = log["reward"] + ~log["terminated"] * values(models[0], following).max(1)
        model = HistGradientBoostingRegressor(
            **SETTINGS, categorical_features=is_category, early_stopping=False
        )
        weight = 1 / log["propensity"] if "propensity" in log else None
        models.insert(0, model.fit(now, labels, sample_weight=weight))
    return lambda states, step: tried[values(models[step], coded(states)).argmax(1)]
