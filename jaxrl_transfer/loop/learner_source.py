"""Source data from a learner that is trained on each source task."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core import catalog, settings
from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, Learner, Source, Task
from jaxrl_transfer.core.pytree import setting, static
from jaxrl_transfer.loop.rollout import rollout
from jaxrl_transfer.loop.run import check_actions
from jaxrl_transfer.loop.sources import MOST_EPISODES, _each_source, _record


class LearnerSource(Source):
    """The episodes that a learner plays while it learns each source task from nothing."""

    learner: str | dict[str, Any] = setting(
        doc="A learner's name, or a table of its `name` and settings.", static=True
    )
    episodes: int = setting(
        doc="Episodes in each source.", static=True, least=1, most=MOST_EPISODES
    )

    def validate(self) -> None:
        if self._learner().uses_known_ratio:
            raise UserError("The learner has no source of its own, so it has no known ratio.")

    def load(self, task: Task) -> Source:
        return Training(self._learner(), self.episodes)

    def _learner(self) -> Learner:
        table = {"name": self.learner} if isinstance(self.learner, str) else dict(self.learner)
        kind = catalog.find("learner", table.pop("name", None), catalog.LEARNERS)
        learner: Learner = settings.build(kind, table, "learner")
        return learner


class Training(Source):
    """A `LearnerSource` whose learner has been built."""

    learner: Learner
    episodes: int = static()

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        def collect_one(key: Array, env: Env) -> Transitions:
            horizon, learner = env.spec.horizon, self.learner
            spec = env.spec.replace(capacity=self.episodes * horizon)  # so it cannot fill
            check_actions(learner, spec)

            def play(state: Any, number: Array) -> tuple[Any, Transitions]:
                keys = jax.random.split(jax.random.fold_in(key, number + 1), horizon + 2)
                rows = rollout(keys[-1], env, lambda obs, h: learner.act(keys[h], state, obs, h))
                rows = rows.replace(weight=rows.weight * ~learner.stopped(state))
                return learner.update(keys[-2], state, rows), rows

            def play_all(state: Any, numbers: Array) -> tuple[Any, Transitions]:
                return jax.lax.scan(play, state, numbers)

            state = learner.init(jax.random.fold_in(key, 0), spec, Transitions.empty(spec, (0, 0)))
            return _record(env, self.episodes, play_all, jax.tree.map(jnp.asarray, state))

        return _each_source(collect_one, key, sources)
