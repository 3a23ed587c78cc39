"""A sweep of 200 trials over learning rate and seed, beside PyTorch and JAX. See racing.py.

A trial trains the tiny MLP for one epoch, from weights that its seed decides. Everyone has one
core, as each process of a sweep would. The peers' compiling and tracing is not timed.
"""

import contextlib
import statistics
import sys

import contestants
import numpy as np
from workloads import B1, B2, EPS, ROWS, SHUFFLE_SEED, write_inputs
from workloads.mlp import WORKLOADS

TINY = WORKLOADS["tiny"]
STEPS = ROWS // TINY.batch
RATES = np.geomspace(1e-4, 1e-2, 10).tolist()
CHECKED_TRIALS = len(RATES)
LOSS_TOLERANCE = 2e-3  # Of the mean last loss. Over an epoch, rounding leads the contestants apart.
ENTRANTS = {
    "numflow one-session": [""],
    "numflow graph-each": [""],
    "PyTorch eager": [""],
    "JAX scan": ["", "no-ynnpack", "unrolled", "unrolled no-ynnpack"],
    "JAX vmap-scan": ["", "no-ynnpack", "by-10", "by-10 no-ynnpack"],
}


def trials(count, like):
    """Each trial's rate and initial parameters."""
    for number in range(count):
        normal = np.random.default_rng(number // len(RATES)).standard_normal
        yield RATES[number % len(RATES)], [normal(p.shape, p.dtype) * p.std() for p in like]


def numflow(workload, inputs, threads, settings):
    import numflow as nf
    from numflow.backends.cpu.llvm import loader as kernels

    data = nf.data.Dataset(inputs[:2]).shuffle(SHUFFLE_SEED).repeat().batch(workload.batch)

    def build(rate, parameters):
        with nf.Graph() as graph:
            loss = workload.numflow(parameters, *data.next())
            weights, adam = (
                graph.variables[-len(parameters) :],
                nf.optimizers.Adam(rate, B1, B2, EPS),
            )
            update, scale = adam.minimize(loss), adam.lr_scale
        return nf.Session(graph, threads=threads), loss, update, weights, scale

    def train(session, loss, update, *_):
        session.loop(update, STEPS - 1)
        return session.run(loss, targets=update)

    def graph_each(rate, parameters):
        with (job := build(rate, parameters))[0]:
            return train(*job)

    session, _, _, weights, scale = job = build(1.0, inputs.parameters)
    fresh = {variable: session.get(variable) for variable in session.graph.variables}

    def one_session(rate, parameters):
        session.set(fresh | dict(zip(weights, parameters, strict=True)) | {scale: rate})
        session.rewind(data)
        return train(*job)

    trial = graph_each if "graph-each" in settings else one_session
    trial(*next(trials(1, inputs.parameters)))
    counts = kernels.counts.copy()

    def sweep(count):
        losses = [trial(*given) for given in trials(count, inputs.parameters)]
        if kernels.counts != counts:
            sys.exit("A trial after the first needed a new kernel.")
        return np.mean(losses)

    return sweep


def pytorch(workload, inputs, threads, settings):
    def trial(rate, parameters):
        own = inputs._replace(parameters=parameters)
        return contestants.pytorch(workload, own, threads, settings, rate)(STEPS)

    return lambda count: np.mean([trial(*given) for given in trials(count, inputs.parameters)])


def jax(workload, inputs, threads, settings):
    jax = contestants.import_jax(inputs, settings)
    import optax

    data = jax.device_put((inputs.features, inputs.labels, inputs.batches[:STEPS]))

    def trial(rate, parameters, features, labels, batches):
        adam = optax.adam(rate, B1, B2, EPS)

        def step(state, rows):
            batch = (array.at[rows].get(mode="promise_in_bounds") for array in (features, labels))
            loss, gradients = jax.value_and_grad(workload.jax)(state[0], *batch)
            changes, moments = adam.update(gradients, state[1])
            return (optax.apply_updates(state[0], changes), moments), loss

        state, unroll = (parameters, adam.init(parameters)), 4 if "unrolled" in settings else 1
        return jax.lax.scan(step, state, batches, unroll=unroll)[1][-1]

    one, many = jax.jit(trial), jax.jit(jax.vmap(trial, (0, 0, None, None, None)))

    def sweep(count):
        given = list(trials(count, inputs.parameters))
        if "scan" in settings:
            return np.mean([one(rate, parameters, *data) for rate, parameters in given])
        size = 10 if "by-10" in settings else count
        groups = (given[start : start + size] for start in range(0, count, size))
        stacks = (jax.tree.map(lambda *x: np.float32(x), *group) for group in groups)
        return np.mean(np.concatenate([many(*stack, *data) for stack in stacks]))

    return sweep


def main():
    import racing
    import results
    from rich.console import Console
    from rich.table import Table

    parser = racing.parser(__doc__, rounds=3)
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    settings = racing.settings_of(ENTRANTS, options.peers, [1])
    with racing.folders(options) as (folder, cache), contextlib.ExitStack() as stack:
        write_inputs(TINY, inputs := folder / "tiny.npz")
        live = {s: stack.enter_context(racing.Contestant(s, cache, "trials.py")) for s in settings}
        racing.checked_losses(live, inputs, CHECKED_TRIALS, LOSS_TOLERANCE)
        early = racing.all_at_once(live, inputs, CHECKED_TRIALS)
        whole = {s: live[s] for s in live if "vmap" in s.entrant and "by-10" not in s.options}
        racing.all_at_once(whole, inputs, options.trials)  # A new count is compiled again.
        late = {}

        def measure(setting):
            late[setting] = live[setting].train(setting, inputs, options.trials)
            return late[setting].seconds

        times = racing.race(settings, measure, options.rounds)
    if not options.rounds:
        return
    best, result = racing.best_settings(times), {}
    memory = f"peak MiB after {2 * CHECKED_TRIALS} trials", "at the end"
    table = Table(f"{options.trials} trials", "setting", "s", "over numflow", "mean loss", *memory)
    for entrant, s in best.items():
        result[entrant] = row = {
            "setting": s.options,
            "seconds": statistics.median(times[s]),
            "over_numflow": racing.paired_ratio(times[s], times[settings[0]]),
            "loss": late[s].loss,
            "peak_mib_early": early[s].peak_kibibytes / 1024,
            "peak_mib": late[s].peak_kibibytes / 1024,
        }
        forms = "{}", "{:.2f}", "{:.2f}x", "{:.4f}", "{:.1f}", "{:.1f}"
        table.add_row(entrant, *map(str.format, forms, row.values()))
    Console(width=150).print(table)
    results.save(options.save, "trials", f"tiny, {options.trials} trials", {"entrants": result})


if __name__ == "__main__":
    makers = {"numflow": numflow, "PyTorch": pytorch, "JAX": jax}
    if sys.argv[1:] and sys.argv[1] in makers:
        contestants.serve(makers, *sys.argv[1:])
    else:
        main()
