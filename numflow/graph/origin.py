"""The line of the user's program that built a node."""

import contextlib
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__
_own_files: set[str] = set()  # Those met so far. Each new node walks some ten frames of them.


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
    while (file := frame.f_code.co_filename) in _own_files or _is_own(file):
        if (outer := frame.f_back) is None:
            break
        frame = outer
    return tuple.__new__(Origin, (file, frame.f_lineno))  # Twice as fast as calling the class.


def _is_own(file: str) -> bool:
    if is_own := file.startswith(_NOT_THE_USERS):
        _own_files.add(file)
    return is_own
