"""`adaptive`'s equations in float64, on dense tables and in the dual. Pairs are [S, A] here."""

import numpy as np


def table(flat, states):
    """[..., S, A] from the posterior's [..., P]."""
    flat = np.asarray(flat, float)
    return flat.reshape(*flat.shape[:-1], -1, states).swapaxes(-1, -2)


def regression(kernels, variances, labels, noise, weight, guess, share):
    """Held-out means and variances under a sum of `kernels` [G, P, P], and MacKay's update."""
    shared, own = np.tensordot(variances[:-1], kernels, 1), variances[-1]
    spread = (own + noise) / weight
    centre = np.average(labels, 1, 1 / spread)[:, None]
    mean, variance = np.zeros(labels.shape), np.zeros(len(noise))
    for pair in range(len(noise)):
        rest = np.arange(len(noise)) != pair
        gain = np.linalg.solve((shared + np.diag(spread))[rest][:, rest], shared[pair, rest])
        mean[:, pair] = centre[:, 0] + (labels - centre)[:, rest] @ gain
        variance[pair] = shared[pair, pair] - gain @ shared[pair, rest]

    total = own + variance + noise
    say = weight * own / total
    own = (own * say @ (((labels - mean) ** 2).mean(0) / total) + guess) / (say.sum() + 1)
    inverse = np.linalg.inv(shared + np.diag(spread))
    dual = (labels - centre) @ inverse
    sizes = variances[:-1] ** 2 * np.einsum("rp,gpq,rq->g", dual, kernels, dual) / len(labels)
    directions = variances[:-1] * np.einsum("pq,gpq->g", inverse, kernels)
    return mean, own + variance, np.append((sizes + share * own) / (directions + 1), own)


class Posterior:
    """Of one source, from `counts` [2, S, A, S + 1], given a fitted `mixture`'s prior."""

    def __init__(self, mixture, counts):
        prior, tuning, states = mixture.prior, mixture.tuning, counts.shape[1]
        self.prior, self.tuning, self.shares = prior, tuning, np.ravel(mixture.shares)
        self.visits, source = counts.sum(-1)
        self.outcomes = counts / counts.sum(-1, keepdims=True).clip(1)
        self.observed = (np.float64(mixture.model.reward[:, 0]) - prior.level) / prior.spread
        self.effects = table(prior.effects.mean, states)
        self.variance, noise = table(prior.effects.variance, states), table(prior.noise, states)
        self.noise = np.maximum(noise.sum(0), prior.concentration * self.variance[0])
        self.coupling = np.clip(2 * noise[0] / noise.sum(0), 1e-6, 1)
        self.lump, shifted = 1 / (self.variance / self.noise + 1 / tuning.most_worth)
        self.worth = np.stack([0 * source, source, 1 / (1 / shifted + 1 / source)])
        self.total = self.visits + self.worth + self.lump

        holding, alone = self.shares[:2], self.shares[2:]
        odds = np.append(holding**2 * holding.sum() / (holding**2).sum(), alone)
        joint = odds[:, None, None] * table(mixture.likelihood[0], states)
        same, shifted, *_, new_reward = joint / joint.sum(0)
        same += new_reward * (1 - self.coupling) * (self.visits > 0)
        self.weights = np.stack([1 - same - shifted, same, shifted])

    def rewards(self, weights):
        """In standard units. Its hypotheses are: new, the same, shifted."""
        target, source = self.observed
        usual, shift = self.effects[:, 0]
        guide, lump = np.stack([usual, source, source + shift]), self.coupling * self.lump
        before = (self.worth * guide + lump * usual) / (self.worth + lump)
        worth = self.coupling * (self.worth + self.lump)
        return (weights * (self.visits * target + worth * before) / (self.visits + worth)).sum(0)

    def following(self, weights, values):
        outcomes, prior = np.append(values, 0), self.prior
        along = np.float64(prior.directions[0]) @ values
        usual, shift = np.einsum("n,dnsa->dsa", along, self.effects[:, 1:] - self.effects[:, :1])
        usual += prior.locality * values[:, None] + (1 - prior.locality) * prior.landing @ outcomes
        target, source = self.outcomes @ outcomes
        guide = np.stack([source, source, source + shift])
        means = (self.visits * target + self.worth * guide + self.lump * usual) / self.total
        return (weights * means).sum(0).clip(values.min(), values.max())

    def priced_q(self, horizon, episodes, optimism, patience):
        """With no jitter, on a task that never ends and whose source has seen every pair."""
        prior, tuning, visits, states = self.prior, self.tuning, self.visits, len(self.visits)
        weights, total, thin = self.weights, self.total, 1 / (visits + 1)
        uses, kept = (episodes + tuning.lifetime) * thin, 1 - visits / total
        labels = table(prior.labels, states)
        better = labels > (weights * labels).sum(0)
        tilted = weights * (1 + better * tuning.tilt * optimism**2 * uses)
        tilted /= tilted.sum(0)
        rewards = self.rewards(tilted)
        headroom = rewards.max() + 1 - rewards

        shared = self.variance[1] - prior.effects.variances[1, -1]
        variance = (weights * self.noise / total).sum(0)
        variance += tuning.shared * weights[2] * kept[2] ** 2 * shared
        usual, rate = visits.sum() / states, uses * optimism**2 / states
        fixed = optimism * np.log1p(uses * usual / episodes) * variance
        redrawn = weights[0] * kept[0] ** 2 + (1 - weights[0]) * thin / patience
        frequented = np.sqrt((visits.sum(1, keepdims=True) + 1) / usual)
        fixed += rate * tuning.redrawn * frequented * redrawn * self.variance[0]
        share = min(prior.reward_share[0], 1)
        fixed = (1 - share) * fixed + limited(share * fixed, headroom)
        unseen = (weights * np.minimum(self.lump, 1) / total / (total + 1)).sum(0)
        fixed += rate * tuning.prize * thin * ((unseen + thin / patience) * headroom) ** 2
        door = (
            rate
            * tuning.door
            * (unseen + weights[1] * thin * (1 / patience + self.shares[2:].sum()))
        )

        values, q = np.zeros(states), []
        for _ in range(horizon):
            following = self.following(tilted, values)
            rise = values.max() - following
            price = np.sqrt(limited(fixed + door * rise**2, headroom + rise))
            q.insert(0, rewards + following + price)
            values = q[0].max(1)
        return np.array(q)


def limited(square, most):
    return square * most**2 / (square + most**2)
