"""One contestant in a process of its own: `contestants.py INPUTS FAMILY THREADS [SETTING...]`.

The file of inputs is named after its workload. With the setting "cuda" it trains on the GPU, in
float32 without TF32.

For each number on standard input it trains that many steps, and answers with the seconds taken, the
last step's loss and the process's peak memory. A library is imported only by its own contestant.
"""

import os
import re
import sys
import time
from pathlib import Path

from workloads import B1, B2, BATCHES, EPS, RATE, SHUFFLE_SEED, find_workloads, read_inputs

WARM_UP_STEPS = 3


def numflow(workload, inputs, threads, settings):
    import numflow as nf

    with nf.Graph() as graph:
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


def pytorch(workload, inputs, threads, settings):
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

    def loss_of(parameters, rows):
        batch = (array.index_select(0, rows) for array in data)
        return workload.pytorch(parameters, *batch, compiled="compiled" in settings)

    if "compiled" not in settings:
        trainable = [p.requires_grad_() for p in parameters]
        capturable = "graph" in settings and device == "cuda"
        adam = torch.optim.Adam(trainable, RATE, (B1, B2), EPS, fused=True, capturable=capturable)

        def step(rows):
            adam.zero_grad()
            loss = loss_of(parameters, rows)
            loss.backward()
            adam.step()
            return loss
    else:  # The whole step, with its update, as one graph.
        moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in parameters]
        count = torch.zeros(())

        @torch.compile(fullgraph=True, dynamic=False, options={"cpp_wrapper": "cpp" in settings})
        def step(rows):
            gradients, loss = torch.func.grad_and_value(loss_of)(parameters, rows)
            count.add_(1)
            root = (1 - B2**count).sqrt()
            size = RATE * root / (1 - B1**count)
            for p, g, (m, v) in zip(parameters, gradients, moments, strict=True):
                m.copy_(B1 * m + (1 - B1) * g)
                v.copy_(B2 * v + (1 - B2) * g * g)
                p.sub_(size * m / (v.sqrt() + EPS * root))
            return loss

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


def jax(workload, inputs, threads, settings):
    if "no-ynnpack" in settings:
        os.environ["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    os.environ["JAX_PLATFORMS"] = "cuda" if "cuda" in settings else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The others need the GPU's memory too.
    import jax
    import optax

    jax.config.update("jax_default_matmul_precision", "highest" if "cuda" in settings else None)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    *data, parameters = jax.device_put(tuple(inputs))
    adam = optax.adam(RATE, B1, B2, EPS)
    state, layout = jax.tree.flatten((parameters, adam.init(parameters), jax.numpy.int32(0)))

    def step(state, features, labels, batches):
        parameters, moments, count = layout.unflatten(state)
        rows = batches[count % BATCHES]
        batch = (array.at[rows].get(mode="promise_in_bounds") for array in (features, labels))
        loss, gradients = jax.value_and_grad(workload.jax)(parameters, *batch)
        changes, moments = adam.update(gradients, moments)
        return jax.tree.leaves((optax.apply_updates(parameters, changes), moments, count + 1)), loss

    def scan(steps, state, *data):
        unroll = 1 if "unrolled" not in settings else 8 if "cuda" in settings else 4
        state, losses = jax.lax.scan(lambda s, _: step(s, *data), state, None, steps, unroll=unroll)
        return state, losses[-1]

    one = jax.jit(step, donate_argnums=0)
    many = jax.jit(scan, static_argnums=0, donate_argnums=1)

    def train(steps):
        nonlocal state
        if "scan" in settings:
            state, loss = many(steps, state, *data)
        else:
            for _ in range(steps):
                state, loss = one(state, *data)
        return float(loss)

    return train


def peak_kibibytes():
    return re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]


def main(path, family, threads, *settings):
    # XLA has no reliable setting for its threads, so everyone is limited by affinity.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-int(threads) :])
    make = {"numflow": numflow, "PyTorch": pytorch, "JAX": jax}[family]
    workload = find_workloads()[Path(path).stem]
    train = make(workload, read_inputs(Path(path)), int(threads), settings)
    for line in sys.stdin:
        start = time.perf_counter()
        loss = float(train(int(line)))
        print(time.perf_counter() - start, loss, peak_kibibytes(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
