"""Unique names."""


class Names:
    """A namespace that gives out each name once, and then `name_1`, `name_2` and so on."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        """`wanted`, with a suffix if that name is taken."""
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name
