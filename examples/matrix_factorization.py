"""Factorises made-up ratings of 200,000 users for 20,000 items, with sparse updates.

A step touches at most 1,024 rows of each table. With `--dense` it updates all of them, to the same
result.
"""

import sys
import time

import numpy as np

import numflow as nf

USERS, ITEMS, RANK, RATINGS, HELD_OUT, NOISE = 200_000, 20_000, 4, 8_000_000, 100_000, 0.1
sparse = "--dense" not in sys.argv

random = np.random.default_rng(0)
tastes, traits = (random.standard_normal((n, RANK), np.float32) for n in (USERS, ITEMS))
users, items = (random.integers(0, n, RATINGS, np.int32) for n in (USERS, ITEMS))
ratings = (tastes[users] * traits[items]).sum(1) / RANK**0.5
ratings += NOISE * random.standard_normal(RATINGS, np.float32)
data = nf.data.Dataset((users[HELD_OUT:], items[HELD_OUT:], ratings[HELD_OUT:]))

with nf.Graph(seed=0) as graph:
    user, item, rating = data.shuffle().repeat(4).batch(1024).next()
    of_user, of_item = (nf.nn.Embedding(n, 2 * RANK, sparse=sparse) for n in (USERS, ITEMS))
    predicted = nf.sum(of_user(user) * of_item(item), -1)
    loss = nf.mean(nf.nn.squared_error(predicted, rating))
    train = nf.optimizers.Adagrad(0.3).minimize(loss)

with nf.Session(graph) as session:
    session.run(train)  # It compiles.
    start = time.perf_counter()
    steps = session.loop(train)
    print(f"{steps} steps, {(time.perf_counter() - start) / steps * 1e6:.0f} µs each")
    error = session.run(
        loss, {user: users[:HELD_OUT], item: items[:HELD_OUT], rating: ratings[:HELD_OUT]}
    )

print(f"Held-out RMSE: {error**0.5:.3f}; guessing 0 gives {ratings.std():.3f}")
