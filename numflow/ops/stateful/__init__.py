"""Variables, counters, and the random numbers that are drawn from counters."""
