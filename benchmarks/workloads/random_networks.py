"""Eighteen seeded random networks that nobody has tuned for: residual, attention and recurrent."""

from workloads import random_shapes
from workloads.images import Mobilenet, Resnet
from workloads.sequences import Encoder, Llama, Recurrent

COUNT = 18
LEAST_FLOP, MOST_FLOP = 3e7, 8e9  # For each step, roughly.
LONG_FLOP = 1e9


def residual(between, chance):
    """A model's class and fields, and about how many multiply-adds an example takes."""
    side, first, stages, blocks = between(12, 64), between(8, 64), between(2, 3), between(1, 2)
    widths = tuple(first * 2**stage for stage in range(stages))
    products = side**2 * first**2 * stages * blocks
    if chance(0.6):
        return Resnet, {"side": side, "widths": widths, "blocks": blocks}, 18 * products
    layout = tuple((w, 1 + (w > first and not i)) for w in widths for i in range(blocks))
    fields = {"side": side, "blocks": layout, "expansion": between(2, 6)}
    return Mobilenet, fields, 4 * fields["expansion"] * products


def text(between, width, longest):
    sizes = between(1, 3), width, between(16, longest), between(30, 10_000)
    return dict(zip(("depth", "width", "context", "tokens"), sizes, strict=True))


def attention(between, chance):
    key_heads, group, size = between(1, 4), between(1, 3), 2 * between(6, 32)
    fields = text(between, n := key_heads * group * size, 1500) | {"heads": key_heads * group}
    products = fields["context"] * fields["depth"] * n * (12 * n + 2 * fields["context"])
    if chance(0.5):
        return Encoder, fields, products
    fields |= {"key_heads": key_heads, "hidden": between(2 * n, 4 * n)}
    return Llama, fields, products + fields["context"] * n * fields["tokens"]


def recurrent(between, chance):
    fields = text(between, n := between(24, 600), 200) | {"kind": "gru" if chance(0.5) else "lstm"}
    fields["tokens"] = between(30, 1000)
    return Recurrent, fields, fields["context"] * n * (8 * n * fields["depth"] + fields["tokens"])


def draw(number):
    between, chance = random_shapes.choosers(number)
    while True:
        model, fields, products = (residual, attention, recurrent)[number % 3](between, chance)
        batch = between(1, 128)
        if LEAST_FLOP <= (flop := 6 * batch * products) <= MOST_FLOP:
            chunk = max(2, round(2e9 / flop))
            return model(
                **fields, batch=batch, chunk=chunk, checked_steps=2, is_long=flop > LONG_FLOP
            )


NUMBERS = range(random_shapes.COUNT, random_shapes.COUNT + COUNT)
WORKLOADS = {f"shape{number}": draw(number) for number in NUMBERS}
