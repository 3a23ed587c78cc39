"""A physics-informed network: a tanh MLP u of one variable, with the loss (u'' + u - x)²."""

import itertools
from dataclasses import dataclass

import numpy as np

from workloads import ROWS, STEP, Workload


@dataclass(frozen=True)
class Pinn(Workload):
    """The labels are the right-hand side, x. Each library differentiates in its fastest way."""

    widths: tuple[int, ...]

    def arrays(self, random):
        x = random.uniform(-1, 1, (ROWS, 1)).astype(np.float32)
        parameters = []
        for before, after in itertools.pairwise(self.widths):
            weights = random.standard_normal((before, after), np.float32) * before**-0.5
            parameters += [weights, np.zeros(after, np.float32)]
        return x, x, parameters

    def numflow(self, parameters, x, source):
        import numflow as nf

        u = x
        for i, (w, b) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            layer = nf.nn.Dense(len(b), weight_initializer=w, bias_initializer=b)
            u = layer(nf.tanh(u) if i else u)
        [slope] = nf.gradients(u, [x], mode="forward")
        [curvature] = nf.gradients(slope, [x], mode="forward")
        return nf.mean((curvature + u - source) ** 2)

    def pytorch(self, parameters, x, source, compiled):
        import torch

        def model(u):
            for i in range(0, len(parameters), 2):
                u = torch.addmm(parameters[i + 1], u.tanh() if i else u, parameters[i])
            return u

        if compiled:
            slope = torch.func.grad(lambda x: model(x).sum())
            u, curvature = model(x), torch.func.grad(lambda x: slope(x).sum())(x)
        else:
            u = model(x.requires_grad_())
            [slope] = torch.autograd.grad(u.sum(), x, create_graph=True)
            [curvature] = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + u - source).square().mean()

    def jax(self, parameters, x, source):
        import jax

        def model(u):
            for i in range(0, len(parameters), 2):
                u = (jax.numpy.tanh(u) if i else u) @ parameters[i] + parameters[i + 1]
            return u

        ones = (jax.numpy.ones_like(x),)
        (u, _), (_, curvature) = jax.jvp(lambda x: jax.jvp(model, (x,), ones), (x,), ones)
        return ((curvature + u - source) ** 2).mean()


WORKLOADS = {
    "pinn": Pinn((1, 32, 32, 1), batch=128, chunk=500, checked_steps=20, targets={STEP: (1.5, 3)})
}
