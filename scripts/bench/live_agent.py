"""How long a live agent's decisions wait while another thread learns and compiles."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench.launch import launch, print_table
from bench.timing import serve

CASES = {"Taxi-v4": 20, "CartPole-v1": 2}
"""The default learner's episodes in each: Taxi's outgrow the first storage."""


def decisions(task, episodes):
    """Seconds of each `act`, asked a hundred times a second. Only the first compiles its own."""
    import gymnasium

    from jaxrl_transfer.interop.gymnasium_agent import agent_for, play

    env = gymnasium.make(task, max_episode_steps=200)
    agent, state, seconds = agent_for(env), env.reset(seed=0)[0], []
    agent.act(state, episode="first")
    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(play, agent, env, episodes)
        while not learning.done():
            began = time.perf_counter()
            agent.act(state, episode=len(seconds))
            seconds.append(time.perf_counter() - began)
            time.sleep(0.01)
        learning.result()
    return {"calls": len(seconds), "median": statistics.median(seconds), "slowest": max(seconds)}


def print_live_agent():
    def row(task):
        found = launch("live_agent", "decisions", one_core=False, task=task, episodes=CASES[task])
        return [
            task,
            f"{found['calls']:,}",
            *(f"{1e3 * found[x]:.1f}" for x in ("median", "slowest")),
        ]

    print_table(["While it learns", "Calls of `act`", "Median, ms", "Slowest, ms"], map(row, CASES))


if __name__ == "__main__":
    serve({"decisions": decisions})
