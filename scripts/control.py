"""The Gymnasium figures of docs/sim-to-real.md: the real return of the recommended policy.

    python scripts/control.py simulator hopper lander --seeds 5

simulator  the ranges cover the change, and there is one real episode
left-out   they leave the changed parameter out; `set_obs` is given, and three episodes
log        100 logged episodes in place of the simulator, and ten real ones
reference  what random actions, the logged rule and any expert earn in the real system
"""

import argparse
import time

import gymnasium
import numpy as np
from control_tasks import HELD_OUT, OTHERS, TUNING

import jaxrl_transfer as jt
from jaxrl_transfer.core.runtime import cache_compiled_programs
from jaxrl_transfer.interop.gymnasium_agent import agent_for, play, record

CASES = TUNING | HELD_OUT | OTHERS
EPISODES = {"simulator": 1, "left-out": 3, "log": 10}
LOGGED, TESTS = 100, 10


def noisy_log(case, seed):
    """Episodes of the rule, whose share of random actions rises from none to all."""
    env, rule, rng = case.make(), case.rule(), np.random.default_rng(seed)
    counted = gymnasium.wrappers.RecordEpisodeStatistics(env)

    def policy(obs):
        is_random = rng.random() < counted.episode_count / LOGGED
        return env.action_space.sample() if is_random else rule(obs)

    return record(counted, policy, LOGGED, seed=seed)


def real_system(case, options, seed):
    """With sensors whose noise is a share of each coordinate's spread."""
    env, rng = case.make(**case.real), np.random.default_rng(seed)
    if options.noise:
        spread = record(env, None, 20).filter(regex="^state").std().to_numpy()
        env = gymnasium.wrappers.TransformObservation(
            env, lambda obs: obs + options.noise * spread * rng.normal(size=len(obs)), None
        )
    return env


def run(case, options, seed):
    """The value after each of the real episodes, the CPU-seconds of learning, and diagnostics."""
    real = real_system(case, options, seed)
    if options.kind == "log":
        given = {"logs": [noisy_log(case, seed)]}
    elif options.kind == "simulator":
        given = {"simulator": jt.Simulator(case.make, case.ranges)}
    else:
        ranges = {name: x for name, x in case.ranges.items() if name not in case.real}
        given = {"simulator": jt.Simulator(case.make, ranges, case.set_obs)}
    began, values, testing = time.process_time(), [], 0.0
    learner = jt.make_learner("residual", transfer=options.transfer)
    agent = agent_for(real, learner, seed=seed, **given)
    for _ in range(options.episodes or EPISODES[options.kind]):
        play(agent, real, 1)
        testing -= time.process_time()
        values.append(play(agent, real, TESTS, learn=False).mean())
        testing += time.process_time()
    return values, time.process_time() - began - testing, agent.diagnostics


def print_references(name, options):
    case = CASES[name]
    policies = {"random": None, "rule": case.rule and case.rule(), "expert": case.expert}
    for label, policy in policies.items():
        if policy or label == "random":
            log = record(real_system(case, options, 0), policy, 5 * TESTS)
            print(f"{name}, {label}: {log.reward.sum() / (5 * TESTS):.1f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=[*EPISODES, "reference"])
    parser.add_argument("cases", nargs="+", choices=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1, help="tuning had 0, and 1,000 on")
    parser.add_argument("--episodes", type=int)
    parser.add_argument("--transfer", default="residual")
    parser.add_argument("--noise", type=float, default=0.0, help="of the real sensors")
    options = parser.parse_args()
    cache_compiled_programs()
    for name in options.cases:
        if options.kind == "reference":
            print_references(name, options)
            continue
        found = []
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            values, seconds, diagnostics = run(CASES[name], options, seed)
            found.append((values[-1], seconds))
            shown = " ".join(f"{key}={x:.3g}" for key, x in diagnostics.items())
            print(
                f"  seed {seed}: {np.round(values, 1).tolist()} {seconds:.0f} s {shown}", flush=True
            )
        (value, seconds), worst = np.median(found, 0), min(found)[0]
        print(f"{options.kind} {name}: median {value:.1f}, worst {worst:.1f}, {seconds:.0f} s")


if __name__ == "__main__":
    main()
