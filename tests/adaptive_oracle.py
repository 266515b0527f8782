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
    centre *= max(1 - 1 / (1 / spread).sum() / (centre**2).mean(), 0)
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
        doubt = self.variance * np.maximum(prior.reward_share, 1)[:, None, None]
        self.noise = np.maximum(noise.sum(0), prior.concentration * doubt[0])
        self.coupling = np.clip(2 * noise[0] / noise.sum(0), 1e-6, 1)
        usual = np.minimum(self.noise, self.noise[self.visits > 0].mean())
        self.lump, shifted = 1 / (doubt / usual + (1 - noise[0] / self.noise) / tuning.most_worth)
        self.worth = np.stack([0 * source, source, 1 / (1 / shifted + 1 / source)])
        self.for_rewards = self.worth.copy(), self.lump
        rest = (noise[0] / self.noise) ** 2 / tuning.most_worth
        self.worth[2], self.lump = 1 / (1 / self.worth[2] + rest), 1 / (1 / self.lump + rest)
        self.total = self.visits + self.worth + self.lump

        alike, _, unlike = table(mixture.outcome_evidence[0], states)
        tested = self.visits > 0
        self.new_moves = ((unlike > alike)[tested].sum() + 1) / (tested.sum() + 2)
        likelihood = table(mixture.likelihood[0], states)
        joint = self.shares[:, None, None] * likelihood
        told = (self.visits > 0) * joint / joint.sum(0)
        odds = tuning.state_weight * self.shares[:, None, None] + told.sum(2, keepdims=True) - told
        squares = self.effects[1] ** 2 / self.variance[1]
        fits = np.exp(-np.maximum(squares[0] / prior.reward_share[1], squares.mean(0)) / 2)
        odds[0], odds[1] = fits * odds[0], odds[1] + (1 - fits) * odds[0]
        joint = odds * likelihood
        same, shifted, *_, new_reward = joint / joint.sum(0)
        same += new_reward * (1 - self.coupling) * (self.visits > 0)
        self.weights = np.stack([1 - same - shifted, same, shifted])

    def rewards(self, weights):
        """In standard units. Its hypotheses are: new, the same, shifted."""
        target, source = self.observed
        usual, shift = self.effects[:, 0]
        guide, (worth, lump) = np.stack([usual, source, source + shift]), self.for_rewards
        before = (worth * guide + self.coupling * lump * usual) / (worth + self.coupling * lump)
        worth = self.coupling * (worth + lump)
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
        """With each price at its mean, where nothing ends and every state has been visited."""
        prior, tuning, visits, states = self.prior, self.tuning, self.visits, len(self.visits)
        weights, total, thin = self.weights, self.total, 1 / (visits + 1)
        uses, kept = (episodes + tuning.lifetime) * thin, 1 - visits / total
        rewards = self.rewards(weights)
        headroom = rewards.max() + 1 - rewards

        shared = self.variance[1] - prior.effects.variances[1, -1]
        variance = (weights * self.noise / total).sum(0)
        variance += tuning.shared * weights[2] * kept[2] ** 2 * shared
        reuse = uses * (visits.sum(1, keepdims=True) + 1) / episodes
        age = 1 + np.log1p(episodes / tuning.lifetime) ** 4
        fixed = tuning.sampling * age * np.log1p(reuse) ** 2 * variance
        fixed += tuning.redrawn * (np.log1p(weights[0] * reuse) * kept[0]) ** 2 * self.variance[0]
        fixed, rate = optimism**2 * fixed, uses * optimism**2 / states
        share = min(prior.reward_share[0], 1)
        fixed = (1 - share) * fixed + limited(share * fixed, headroom)
        unseen = (weights * np.minimum(self.lump, 1) / total / (total + 1)).sum(0)
        fixed += rate * tuning.prize * thin * ((unseen + thin / patience) * headroom) ** 2
        door = rate * tuning.door * (unseen + weights[1] * thin * (1 / patience + self.new_moves))

        values, q = np.zeros(states), []
        for _ in range(horizon):
            following = self.following(weights, values)
            rise = values.max() - following
            price = np.sqrt(limited(fixed + door * rise**2, headroom + rise))
            q.insert(0, rewards + following + price)
            values = q[0].max(1)
        return np.array(q)


def limited(square, most):
    return square * most**2 / (square + most**2)
