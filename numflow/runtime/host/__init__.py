"""The parts of a run that Python carries out, and what sessions share through them."""
