"""The constants that were chosen by trial, on the tasks that the manual marks as tuning tasks."""

# The model
MODEL_STEPS = 25
"""Gradient steps of a network's first fit, for each planning round. A refit takes a fifth."""
MODEL_RATE, BATCH = 3e-3, 128
NOISE_FLOOR = 0.1
"""No miss is judged against less than this, in deviations of a step: networks are no finer."""
TAILS = 4.0
"""Degrees of freedom of the real steps' Student-t errors, so that one impact bends no fit."""
NEAR = 0.1
"""Real rows this close, in deviations, count as one. A balanced system repeats one row."""
SOURCE_ENDINGS = 100
"""With this many real rows, the sources' word on where episodes end counts half."""
CLEAR = 3.0
"""A change to a simulator is believed once it is this many times the networks' own error."""

# The simulator's parameters, in half-ranges
SURVEY_SPREAD = 0.15
"""Around their fit, where the model is refined. It must see both sides to find the best."""
PLAN_SPREAD = 0.05
"""Around their fit, where the policy is trained, since the fit is no more exact."""

# The policy optimiser
DISCOUNT, TRACE, CLIP, ENTROPY = 0.99, 0.95, 0.2, 0.01
"""PPO's usual values. The discount is less where the horizon is under 100 steps."""
HOLDS = 1, 1, 1, 1, 2, 4, 8, 32
"""The steps for which each lane in turn keeps a draw of its noise. Fresh draws cancel out, and
never find what only a sustained action gives: a hilltop, or coming to rest."""
ROUNDS = 120
"""Of a full plan, unless episodes are very short."""
FIRST_NOISE, LEAST_NOISE = 0.5, 0.15
"""A new policy's deviation of actions, and the least that any plan starts with, in half-ranges."""
FIRST_EFFORT, LEAST_EFFORT = 0.3, 0.2
"""Shares of `rounds`: before any real step, and the least that real episode e's 1 / e falls to."""

# The real system
TRIALS = 10
"""Real step n is perturbed with chance TRIALS / (TRIALS + n), to tell an effect from a drift."""
ELITE = 0.2
"""The share of a log's episodes, by return, that show its rule."""
OWN_SHARE = 0.75
"""An episode's return counts for a policy that chose at least this share of its actions."""
