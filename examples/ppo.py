"""Balances a pole on a cart with proximal policy optimisation. The simulation is compiled too."""

import numpy as np

import numflow as nf

CARTS, HORIZON, BATCH, UPDATES, ROUNDS = 32, 64, 256, 32, 200
DISCOUNT, TRACE, CLIP, LONGEST = 0.99, 0.95, 0.2, 500


def starts(count):
    return nf.random.uniform((count, 4), low=-0.05, high=0.05)


def move(state, action):
    """The state after 20 ms of a push to the left or right, and whether the episode has ended."""
    _, speed, angle, spin = state.T
    mass, pole_mass, length = 1.1, 0.1, 0.5
    sin, cos = nf.sin(angle), nf.cos(angle)
    push = (nf.where(action == 1, 10.0, -10.0) + pole_mass * length * spin**2 * sin) / mass
    turn = (9.8 * sin - cos * push) / (length * (4 / 3 - pole_mass * cos**2 / mass))
    state += 0.02 * nf.stack([speed, push - pole_mass * length * turn * cos / mass, spin, turn], 1)
    return state, (abs(state[:, 0]) > 2.4) | (abs(state[:, 2]) > np.radians(12).item())


def log_probability(state, action):
    return nf.take_along_axis(nf.nn.log_softmax(policy(state)), action[..., None])[..., 0]


def play(state, _):
    action = nf.random.categorical(policy(state))
    after, fell = move(state, action)
    return nf.where(fell[:, None], starts(CARTS), after), (state, action, after, fell)


def look_back(later, step):
    """Generalised advantage estimation, from the last step to the first."""
    surprise, fell = step
    advantage = surprise + nf.where(fell, 0, DISCOUNT * TRACE * later)
    return advantage, advantage


def trial(carry, _):
    state, is_up = carry
    state, fell = move(state, policy(state).argmax(1))
    return (state, is_up & ~fell), is_up


with nf.Graph(seed=0) as graph:
    policy, critic = (
        nf.nn.Sequential(nf.nn.Dense(64), nf.tanh, nf.nn.Dense(64), nf.tanh, nf.nn.Dense(n))
        for n in (2, 1)
    )
    carts = nf.Variable(starts(CARTS), trainable=False)
    last, (states, actions, afters, fell) = nf.scan(play, carts, length=HORIZON)
    values = critic(states)[..., 0]
    surprises = 0.1 + nf.where(fell, 0, DISCOUNT * critic(afters)[..., 0]) - values
    _, advantages = nf.scan(look_back, nf.zeros(CARTS), (surprises, fell), reverse=True)
    normalised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    played = states, actions, log_probability(states, actions), normalised, advantages + values
    played = [x.reshape(-1, *x.shape[2:]) for x in played]
    memory = [nf.Variable(np.zeros(x.shape, x.dtype), trainable=False) for x in played]
    collect = nf.group(
        carts.assign(last), [v.assign(x) for v, x in zip(memory, played, strict=True)]
    )

    rows = nf.random.integers((BATCH,), high=CARTS * HORIZON)
    state, action, old, advantage, target = (v[rows] for v in memory)
    ratio = nf.exp(log_probability(state, action) - old)
    gain = nf.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    loss = nf.mean((critic(state)[:, 0] - target) ** 2 - gain)
    rate = 1e-3 * (1 - graph.global_step.astype("float32") / (ROUNDS * UPDATES))
    train = nf.optimizers.Adam(rate, clip_norm=0.5).minimize(loss)

    _, is_up = nf.scan(trial, (starts(100), nf.ones(100, "bool")), length=LONGEST)
    duration = is_up.sum(0).mean()

with nf.Session(graph) as session:
    print(f"Before training: {session.run(duration):.0f} steps of at most {LONGEST}")
    session.loop(nf.cycle(collect, *[train] * UPDATES), ROUNDS * UPDATES)
    print(f"After training: {session.run(duration):.0f} steps of at most {LONGEST}")
