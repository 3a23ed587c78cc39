"""Contestants in a process of their own: `contestants.py FAMILY THREADS`.

Each line of standard input is, in JSON, a file of inputs, a list of settings and a number of steps.
It trains that many more steps, and answers with the seconds taken, the last step's loss and the
process's peak memory. A library is imported only by its own contestant.

With the setting "cuda" it trains on the GPU, in float32 without TF32.
"""

import gc
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np
from workloads import B1, B2, BATCHES, EPS, RATE, SHUFFLE_SEED, read_inputs, read_workload

WARM_UP_STEPS = 3


def numflow(workload, inputs, threads, settings):
    import numflow as nf

    with nf.Graph(seed=0) as graph:
        data = nf.data.Dataset((inputs.features, inputs.labels))
        batched = data.shuffle(SHUFFLE_SEED).repeat().batch(workload.batch)
        loss = workload.numflow(inputs.parameters, *batched.next())
        update = nf.optimizers.Adam(RATE, B1, B2, EPS).minimize(loss)
    session = nf.Session(graph, device="cuda" if "cuda" in settings else "cpu", threads=threads)

    def train(steps):
        if "per-call" in settings:
            for _ in range(steps - 1):
                session.run(update)
        else:
            session.loop(update, steps - 1)
        return session.run(loss, targets=update)

    return train


def pytorch(workload, inputs, threads, settings, rate=RATE):
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if "cuda" in settings else "cpu"
    features, labels, table, *parameters = (
        torch.from_numpy(array).to(device) for array in (*inputs[:3], *inputs.parameters)
    )
    *data, table = (x if x.is_floating_point() else x.long() for x in (features, labels, table))
    batches, parameters = list(table), workload.pytorch_layout(parameters)

    tables, parameters = parameters[: workload.tables], parameters[workload.tables :]
    count = parameters[0].new_zeros(())
    table_moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in tables]

    def loss_of(parameters, batch):
        return workload.pytorch(parameters, *batch, compiled="compiled" in settings)

    def looked_up(rows):
        batch = [array.index_select(0, rows) for array in data]
        return batch, [p.index_select(0, batch[0][:, i]) for i, p in enumerate(tables)]

    def adam_step(p, g, m, v):
        root = (1 - B2**count).sqrt()
        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * g * g
        return p - rate * root / (1 - B1**count) * m / (v.sqrt() + EPS * root), m, v

    def update_tables(features, found, gradients, rule=adam_step):
        """As `SparseAdam` does, but faster, and with no shape that depends on the ids."""
        for i, (p, (m, v)) in enumerate(zip(tables, table_moments, strict=True)):
            ids, places = features[:, i], torch.arange(len(features), device=device)
            shared = ids.new_zeros(len(p)).index_copy_(0, ids, places)[ids]
            g = torch.zeros_like(found[i]).index_add_(0, shared, gradients[i])
            old = m.index_select(0, ids), v.index_select(0, ids)
            new = rule(found[i], g.index_select(0, shared), *old)
            for array, rows in zip((p, m, v), new, strict=True):
                array.index_copy_(0, ids, rows)

    if "compiled" not in settings:
        trainable = [p.requires_grad_() for p in parameters]
        capturable = "graph" in settings and device == "cuda"
        adam = torch.optim.Adam(trainable, rate, (B1, B2), EPS, fused=True, capturable=capturable)

        def step(rows):
            adam.zero_grad()
            batch, found = looked_up(rows)
            loss = loss_of([p.requires_grad_() for p in found] + parameters, batch)
            loss.backward()
            adam.step()
            if tables:
                count.add_(1)
                update_tables(batch[0], [p.detach() for p in found], [p.grad for p in found])
            return loss
    else:  # The whole step, with its update, as one graph.
        moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]

        torch.compiler.reset()  # A process may train many shapes, and Dynamo compiles only eight.

        options = {"cpp_wrapper": "cpp" in settings}
        compiled = torch.compile(fullgraph=True, dynamic=False, options=options)

        @compiled
        def dense_step(rows):
            batch, found = looked_up(rows)
            gradients, loss = torch.func.grad_and_value(loss_of)(found + parameters, batch)
            count.add_(1)
            for p, g, (m, v) in zip(parameters, gradients[len(found) :], moments, strict=True):
                for array, new in zip((p, m, v), adam_step(p, g, m, v), strict=True):
                    array.copy_(new)
            return (loss, batch[0], found, gradients[: len(found)]) if tables else loss

        def step_with_tables(rows):
            """Inductor's scatters are slower than PyTorch's own, and here corrupt the heap."""
            loss, *rest = dense_step(rows)
            update_tables(*rest, rule)
            return loss

        step, rule = (step_with_tables, compiled(adam_step)) if tables else (dense_step, None)

    if "graph" in settings:
        return captured(step, table)
    done = 0

    def train(steps):
        nonlocal done
        for number in range(done, done + steps):
            loss = step(batches[number % BATCHES])
        done += steps
        return loss.item()

    return train


def captured(step, table):
    """PyTorch's `step` as a CUDA graph that picks its own batch. On the CPU it is only called."""
    import torch

    count = torch.zeros(1, dtype=torch.long, device=table.device)
    done, graph, loss = 0, None, None

    def next_step():
        rows = table.index_select(0, count % BATCHES)[0]
        count.add_(1)
        return step(rows).detach()

    def train(steps):
        nonlocal done, graph, loss
        for _ in range(steps):
            if not table.is_cuda:
                loss = next_step()
            elif done < WARM_UP_STEPS:  # As PyTorch asks: on another stream than the default.
                torch.cuda.synchronize()
                with torch.cuda.stream(torch.cuda.Stream()):
                    loss = next_step()
                torch.cuda.synchronize()
            else:
                if graph is None:
                    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                        loss = next_step()
                graph.replay()
            done += 1
        return loss.item()

    return train


def import_jax(inputs, settings):
    if "no-ynnpack" in settings:
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    os.environ["JAX_PLATFORMS"] = "cuda" if "cuda" in settings else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The others need the GPU's memory too.
    import jax

    jax.config.update("jax_default_matmul_precision", "highest" if "cuda" in settings else None)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_enable_x64", inputs.parameters[0].dtype == np.float64)
    return jax


def jax(workload, inputs, threads, settings):
    jax = import_jax(inputs, settings)
    import optax

    *data, parameters = jax.device_put(tuple(inputs))
    adam = optax.adam(RATE, B1, B2, EPS)
    jnp, tables, parameters = (
        jax.numpy,
        parameters[: workload.tables],
        parameters[workload.tables :],
    )
    tables = [(p, jnp.zeros_like(p), jnp.zeros_like(p)) for p in tables]
    state, layout = jax.tree.flatten((parameters, adam.init(parameters), tables, jnp.int32(0)))
    random = jax.random.key(0, impl="unsafe_rbg" if "rbg" in settings else None)

    def updated_table(table, ids, rows, gradient, count):
        """Adam on the rows that were looked up. Repeated ids get their gradients' sum."""
        shared = jnp.zeros(len(table[0]), int).at[ids].set(jnp.arange(len(ids)))[ids]
        gradient = jnp.zeros_like(gradient).at[shared].add(gradient)[shared]
        m = table[1].at[ids].get() * B1 + (1 - B1) * gradient
        v = table[2].at[ids].get() * B2 + (1 - B2) * gradient * gradient
        rows -= RATE * m / (1 - B1**count) / (jnp.sqrt(v / (1 - B2**count)) + EPS)
        return tuple(old.at[ids].set(new) for old, new in zip(table, (rows, m, v), strict=True))

    def step(state, features, labels, batches):
        parameters, moments, tables, count = layout.unflatten(state)
        rows = batches[count % BATCHES]
        batch = [array.at[rows].get(mode="promise_in_bounds") for array in (features, labels)]
        found = [table[0][batch[0][:, i]] for i, table in enumerate(tables)]
        key = {"key": jax.random.fold_in(random, count)} if workload.dropout else {}
        loss, gradients = jax.value_and_grad(workload.jax)(found + parameters, *batch, **key)
        changes, moments = adam.update(gradients[len(found) :], moments)
        tables = [
            updated_table(table, batch[0][:, i], found[i], gradients[i], count + 1)
            for i, table in enumerate(tables)
        ]
        parameters = optax.apply_updates(parameters, changes)
        return jax.tree.leaves((parameters, moments, tables, count + 1)), loss

    def scan(steps, state, *data):
        unroll = 1 if "unrolled" not in settings else 8 if "cuda" in settings else 4
        return jax.lax.scan(lambda s, _: step(s, *data), state, None, steps, unroll=unroll)

    one = jax.jit(step, donate_argnums=0)
    many = jax.jit(scan, static_argnums=0, donate_argnums=1)

    def train(steps):
        nonlocal state
        if "scan" in settings:
            # Each length is compiled anew, so the checked steps are the start of a whole chunk.
            length = workload.chunk if steps == workload.checked_steps else steps
            state, losses = many(length, state, *data)
            return np.asarray(losses)[steps - 1]
        for _ in range(steps):
            state, loss = one(state, *data)
        return float(loss)

    return train


def peak_kibibytes():
    return re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]


def serve(makers, family, threads):
    current, trainers = None, {}
    for line in sys.stdin:
        path, settings, steps = json.loads(line)
        start = time.perf_counter()
        if trainers and path != current:
            trainers.clear()
            gc.collect()
        if (key := tuple(settings)) not in trainers:
            current, file = path, Path(path)
            trainers[key] = makers[family](
                read_workload(file), read_inputs(file), int(threads), key
            )
        loss = float(trainers[key](steps))
        print(time.perf_counter() - start, loss, peak_kibibytes(), flush=True)


if __name__ == "__main__":
    serve({"numflow": numflow, "PyTorch": pytorch, "JAX": jax}, *sys.argv[1:])
