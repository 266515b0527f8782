"""Three plants in physical units, written without sight of the learner. None is tuned on."""

import math

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Plant(gymnasium.Env):
    """Its observation is its state, which stays inside the observation space."""

    @classmethod
    def make(cls, **parameters):
        return gymnasium.wrappers.TimeLimit(cls(**parameters), cls.horizon)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.move_to(*self.np_random.uniform(*self.starts)), {}

    def move_to(self, *state):
        self.state = np.clip(state, self.observation_space.low, self.observation_space.high)
        return self.state.astype(np.float32)

    def saturated(self, action):
        return np.clip(action, self.action_space.low, self.action_space.high).item()


def set_plant(env, obs):
    env.unwrapped.state = np.array(obs, float)


def box(low, high):
    return Box(np.float32(low), np.float32(high))


class Reactor(Plant):
    """An exothermic stirred tank, to be held at an unstable 350 K. Above 385 K it is dumped.

    It shows the reactant (mol/m3) and the tank's and jacket's temperatures, and takes the
    coolant's temperature every 6 s.
    """

    horizon, starts = 80, ((450, 340, 290), (520, 348, 298))

    def __init__(self, heat_transfer=50.0, feed_temperature=350.0, activity=1.0):
        self.heat_transfer, self.feed, self.activity = heat_transfer, feed_temperature, activity
        self.observation_space = box([0, 280, 260], [1000, 450, 330])
        self.action_space = box([265], [325])

    def step(self, action):
        supply, (reactant, tank, jacket) = self.saturated(action), self.state.tolist()
        feed, dt = self.feed + self.np_random.normal(), 0.02
        for _ in range(5):
            rate = self.activity * 7.2e10 * math.exp(-8750 / tank) * reactant
            cooling = self.heat_transfer / 23.9 * (tank - jacket)
            reactant += dt * (1000 - reactant - rate)
            tank += dt * (feed - tank + 0.209 * rate - cooling)
            jacket += dt * (supply - jacket) / 0.08
            if tank > 385:
                return self.move_to(reactant, tank, jacket), -100.0, True, False, {}
        reward = 5 * math.exp(-abs(tank - 350) / 6) - 0.01 * (325 - supply)
        return self.move_to(reactant, tank, jacket), reward, False, False, {}

    @staticmethod
    def control(obs, bias=300.0, gain=7.0):
        reactant, tank, jacket = obs
        supply = bias - gain * (tank - 350) - 0.1 * (reactant - 500) - 0.6 * (jacket - bias)
        return np.float32([supply]).clip(265, 325)


class Crane(Plant):
    """A gantry that carries a hanging load to a mark without sway.

    It shows the trolley's position and speed (mm) and the rope's angle and its rate (degrees), and
    takes a force (N) every 0.2 s.
    """

    horizon, starts = 100, ((2000, -50, -2, -1), (4000, 50, 2, 1))

    def __init__(self, load_mass=200.0, rope_length=2.5, rail_slope=0.0, mark=6000):
        self.load, self.length, self.slope = load_mass, rope_length, rail_slope / 1000
        self.mark = mark / 1000
        self.observation_space = box([0, -5000, -60, -180], [10000, 5000, 60, 180])
        self.action_space = box([-500], [500])

    def step(self, action):
        force, load, length, trolley, dt = self.saturated(action), self.load, self.length, 300, 0.04
        x, speed = (self.state[:2] / 1000).tolist()
        angle, rate = np.radians(self.state[2:]).tolist()
        push = force - (trolley + load) * 9.81 * self.slope + self.np_random.normal(0, 10)
        for _ in range(5):
            sin, cos = math.sin(angle), math.cos(angle)
            pull = load * sin * (9.81 * cos + length * rate**2)
            acceleration = (push - 60 * speed + pull) / (trolley + load * sin**2)
            speed += dt * acceleration
            rate -= dt * ((9.81 * sin + acceleration * cos) / length + 0.02 * rate)
            x, angle = x + dt * speed, angle + dt * rate
            if not 0 <= x <= 10:  # the end buffers
                x, speed = min(max(x, 0.0), 10.0), 0.0
        distance, sway = abs(x + length * math.sin(angle) - self.mark), math.degrees(angle)
        reward = -distance - 0.03 * abs(sway) - 0.05 * (force / 500) ** 2
        obs = self.move_to(1000 * x, 1000 * speed, sway, math.degrees(rate))
        return obs, reward, False, False, {}

    @staticmethod
    def control(obs, gains=(0.4, 0.8, 20, 0), bias=0.0, mark=6000):
        x, speed, angle, rate = obs
        force = bias + np.dot(gains, (mark - x, -speed, angle, rate))
        return np.float32([force]).clip(-500, 500)


class Ferry(Plant):
    """A ship that holds the centre of an eastbound channel, by Nomoto's steering model.

    It shows the distance from the north bank (m), the heading, the rate of turn and the rudder
    (degrees), and takes one of five helm orders every 4 s.
    """

    horizon, starts = 75, ((100, 84, -5, 0), (200, 96, 5, 0))
    orders = np.array([-20.0, -7, 0, 7, 20])

    def __init__(self, turning_gain=0.08, yaw_lag=15.0, cross_current=0.0):
        self.gain, self.lag, self.current = turning_gain, yaw_lag, cross_current
        self.observation_space = box([-2000, 0, -200, -20], [2300, 180, 200, 20])
        self.action_space = Discrete(len(self.orders))

    def step(self, action):
        position, heading, turn, rudder = self.state.tolist()
        order, gust = self.orders[action].item(), self.np_random.normal(0, 1.5)
        for _ in range(4):
            rudder += min(max(order - rudder, -4.0), 4.0)
            turn += (60 * self.gain * (rudder + gust) - turn) / self.lag
            heading += turn / 60
            position += 5 * math.sin(math.radians(heading - 90)) + self.current
        reward = -math.log1p(abs(position - 150) / 10) - 0.2 * (rudder / 20) ** 2
        return self.move_to(position, heading, turn, rudder), reward, False, False, {}

    @staticmethod
    def control(obs, course=90.0, lookahead=120.0, gains=(2, 0.4)):
        position, heading, turn, _ = obs
        wanted = course - math.degrees(math.atan((position - 150) / lookahead))
        return int(np.abs(Ferry.orders - np.dot(gains, (wanted - heading, -turn))).argmin())
