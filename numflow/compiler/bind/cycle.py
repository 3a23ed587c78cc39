"""To be deleted once its users are converted."""

from numflow.compiler.bind.loop_entry import LoopEntry, loop_stage

Turn = LoopEntry
in_turn = loop_stage
