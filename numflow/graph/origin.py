"""The line of the user's program that built a node."""

import contextlib
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__


class Origin(NamedTuple):
    """A line of a source file. As text, it includes the code on that line."""

    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return f"{os.path.basename(self.file)}:{self.line}" + (f": {code}" if code else "")


def caller() -> Origin:
    """The nearest line on the stack that is outside numflow."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)
