"""Gymnasium systems whose simulator is wrong in a known way. It needs the `physics` extra."""

import dataclasses
import functools
from collections.abc import Callable

import gymnasium
import numpy as np
from control_plants import Crane, Ferry, Plant, Reactor, set_plant
from scipy.linalg import solve_discrete_are


@dataclasses.dataclass(frozen=True)
class Case:
    """`make()` is the simulator and `make(**real)` the real system.

    `rule()` gives the controller behind a log. `expert` is one that was tuned on the real system.
    """

    make: Callable
    ranges: dict
    real: dict
    rule: Callable | None = None
    set_obs: Callable | None = None
    expert: Callable | None = None


def mujoco(name, horizon):
    def make(gravity=1.0, mass=1.0, damping=1.0, friction=1.0, gear0=1.0, gear1=1.0):
        """Each parameter multiplies the model's own."""
        env = gymnasium.make(name, max_episode_steps=horizon)
        model = env.unwrapped.model
        for table, factor in (
            (model.opt.gravity, gravity),
            (model.body_mass[1:2], mass),
            (model.dof_damping, damping),
            (model.geom_friction, friction),
            (model.actuator_gear[:1], gear0),
            (model.actuator_gear[1:2], gear1),
        ):
            table *= factor
        return env

    return make


def classic(name, horizon):
    def make(**parameters):
        """Each parameter replaces an attribute."""
        env = gymnasium.make(name, max_episode_steps=horizon)
        for key, value in parameters.items():
            setattr(env.unwrapped, key, value)
        return env

    return make


def lander(gravity=-10.0):
    return gymnasium.make("LunarLander-v3", max_episode_steps=400, gravity=float(gravity))


def plant(kind: type[Plant], parameters, **tuned):
    """From each parameter's (low, high, real value)."""
    ranges = {name: values[:2] for name, values in parameters.items()}
    real = {name: values[2] for name, values in parameters.items()}
    expert = functools.partial(kind.control, **tuned)
    return Case(kind.make, ranges, real, lambda: kind.control, set_plant, expert)


def poles_state(obs):
    return np.r_[obs[0], np.arctan2(obs[1:3], obs[3:5]), obs[5:8]]


def set_poles(env, obs):
    env.unwrapped.set_state(*np.split(poles_state(obs), 2))


def set_arm(env, obs):
    angles = np.arctan2(obs[2:4], obs[:2])
    env.unwrapped.set_state(np.r_[angles, obs[4:6]], np.r_[obs[6:8], 0, 0])


def set_hopper(env, obs):
    env.unwrapped.set_state(np.r_[env.unwrapped.data.qpos[0], obs[:5]], obs[5:])


def regulator():
    """Linear-quadratic, on the double pendulum's finite differences at the top."""
    body = POLES().unwrapped
    body.reset(seed=0)

    def step(point):
        body.set_state(point[:3], point[3:6])
        body.do_simulation(point[6:], body.frame_skip)
        return body.state_vector()

    slopes = np.array([(step(x) - step(-x)) / 2e-5 for x in 1e-5 * np.eye(7)]).T
    a, b = slopes[:, :6], slopes[:, 6:]
    cost = solve_discrete_are(a, b, np.diag([1.0] * 3 + [0.1] * 3), 10)
    gain = np.linalg.solve(10 + b.T @ cost @ b, b.T @ cost @ a)
    return lambda obs: (-gain @ poles_state(obs)).clip(-1, 1)


def reach(obs):
    """A spring and a damper, toward the angles that put the tip on the goal."""
    angles, goal = np.arctan2(obs[2:4], obs[:2]), complex(*obs[4:6])
    elbow = np.copysign(np.arccos(np.clip((abs(goal) ** 2 - 0.0221) / 0.022, -1, 1)), angles[1])
    turn = np.angle(goal / (0.1 + 0.11 * np.exp(1j * elbow)) / np.exp(1j * angles[0]))
    return (0.12 * np.array([turn, elbow - angles[1]]) - 0.025 * obs[6:8]).clip(-1, 1)


def hop(obs):
    """A weak linear rule."""
    weights = np.array(
        [
            [30, -30, 39, -30, -19, -21, 22, -8, 25, 45, -38, 4],
            [5, -15, 33, 24, -1, 20, 5, -8, -21, -47, 38, 22],
            [61, 49, -21, 16, 41, 7, -43, 24, -32, 4, -9, -14],
        ]
    )
    scaled = np.r_[obs[0] - 1.25, obs[1:]] / [0.1, 0.1, 0.2, 0.2, 0.4, 1, 1, 1, 2, 2, 3]
    return (weights @ np.r_[1, scaled] / 100).clip(-1, 1)


def pilot():
    from gymnasium.envs.box2d.lunar_lander import heuristic

    ship = lander()
    return lambda obs: heuristic(ship, obs)


POLES = mujoco("InvertedDoublePendulum-v5", 200)
BODY = {"gravity": (0.3, 1.5), "mass": (0.5, 2), "friction": (0.5, 1.5)}
GEARS = {"gear0": (-1.5, 1.5), "gear1": (-1.5, 1.5), "damping": (0.5, 2)}
TUNING = {
    "double-pendulum": Case(
        POLES,
        {"gravity": (0.5, 2.5), "mass": (0.5, 2), "gear0": (0.5, 1.5)},
        {"gravity": 2},
        regulator,
        set_poles,
    ),
    "reacher": Case(mujoco("Reacher-v5", 50), GEARS, {"gear1": -1}, lambda: reach, set_arm),
    "hopper": Case(mujoco("Hopper-v5", 300), BODY, {"gravity": 0.5}, lambda: hop, set_hopper),
    "lander": Case(lander, {"gravity": (-11.9, -3)}, {"gravity": -5}, pilot),
}
HELD_OUT = {
    "reactor": plant(
        Reactor,
        {
            "heat_transfer": (38, 60, 42),
            "feed_temperature": (342, 358, 354),
            "activity": (0.85, 1.2, 1.08),
        },
        bias=286,
        gain=8,
    ),
    "crane": plant(
        Crane,
        {"load_mass": (100, 700, 580), "rope_length": (1.5, 6, 4.8), "rail_slope": (-20, 20, 15)},
        gains=(0.55, 1.3, 40, -30),
        bias=129,
    ),
    "ferry": plant(
        Ferry,
        {
            "turning_gain": (0.05, 0.11, 0.06),
            "yaw_lag": (10, 35, 28),
            "cross_current": (-0.8, 0.8, 0.55),
        },
        course=83.7,
        lookahead=150,
        gains=(3.5, 0.9),
    ),
}
CRANE = HELD_OUT["crane"]
HELD_OUT["crane-new-mark"] = dataclasses.replace(  # a change of reward that no range covers
    CRANE, real=CRANE.real | {"mark": 4500}, expert=functools.partial(CRANE.expert, mark=4500)
)
# Further Gymnasium tasks to try. The manual quotes none of them.
OTHERS = {
    "pendulum": Case(
        classic("Pendulum-v1", 200), {"g": (5, 15), "m": (0.5, 2)}, {"g": 13, "m": 0.7}
    ),
    "acrobot": Case(
        classic("Acrobot-v1", 200),
        {"LINK_MASS_1": (0.5, 2), "LINK_MASS_2": (0.5, 2)},
        {"LINK_MASS_1": 1.5, "LINK_MASS_2": 0.6},
    ),
    "continuous-car": Case(
        classic("MountainCarContinuous-v0", 400), {"power": (-0.002, 0.002)}, {"power": -0.0012}
    ),
    "single-pendulum": Case(mujoco("InvertedPendulum-v5", 200), GEARS, {"gear0": -0.6}),
    "swimmer": Case(mujoco("Swimmer-v5", 200), GEARS, {"gear0": -1}),
    "cheetah": Case(mujoco("HalfCheetah-v5", 200), BODY | GEARS, {"gravity": 0.6, "gear0": -1}),
}
