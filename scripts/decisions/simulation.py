"""What every problem shares: its logs, and the true value of a policy.

Year 0 is the source and year 1 the target. A policy takes a DataFrame of states and the step, and
gives each row's place among `actions`.
"""

import numpy as np
import pandas as pd


class Problem:
    """A subclass sets these, and defines `start`, `step`, `practice` and a `good` policy.

    Attributes:
        columns: Those of the state that are logged. `start` may give hidden ones too.
        sizes: Episodes of the source, of a small target and of a moderate one.
    """

    columns: tuple[str, ...]
    actions: tuple[str, ...]
    horizon: int
    sizes: tuple[int, int, int]
    trials = 10_000
    logs_propensity = False

    def usually(self, action, stray):
        """[N, A] the chances of a rule that takes a random action this often."""
        chosen = np.asarray(action, int)[:, None] == np.arange(len(self.actions))
        return (1 - stray) * chosen + stray / len(self.actions)

    def rows(self, policy, year, episodes, seed):
        """A DataFrame for each step. With one seed, all policies meet the same luck."""
        states = pd.DataFrame(self.start(np.random.default_rng([seed, year]), episodes))
        going = np.ones(episodes, bool)
        for step in range(self.horizon):
            rng = np.random.default_rng([seed, year, 1 + step])
            chances = np.broadcast_to(self.practice(states), (episodes, len(self.actions)))
            action = (chances.cumsum(1)[:, :-1] < rng.random((episodes, 1))).sum(1)
            if policy and going.any():
                action[going] = policy(states.loc[going, list(self.columns)], step)
            reward, changes, ended = self.step(states, action, year, rng)
            following = states.assign(**changes)
            table = states[list(self.columns)].assign(
                episode=range(episodes),
                step=step,
                action=np.array(self.actions)[action],
                reward=reward,
                terminated=ended,
                **{f"next_{name}": following[name] for name in self.columns},
            )
            if self.logs_propensity:
                table["propensity"] = chances[np.arange(episodes), action]
            yield table[going]
            going = going & ~table["terminated"].to_numpy()
            states = following.where(np.tile(going[:, None], following.shape[1]), states)

    def log(self, year, episodes, seed):
        table = pd.concat(self.rows(None, year, episodes, seed))
        return table.sort_values(["episode", "step"], ignore_index=True)

    def value(self, policy=None):
        """In the target year; of current practice if no policy is given."""
        steps = self.rows(policy, 1, self.trials, 10**6)
        return sum(table["reward"].sum() for table in steps) / self.trials
