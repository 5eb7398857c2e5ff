"""Causal attention over sequences of different lengths, on Triton, with no scores in memory.

A program owns some rows of one tile of one sequence, and steps through the rows that they meet. Backward has one kernel
for the queries and one for the keys and values, so it needs no atomics and repeats bit for bit.

The copy engine reads past a sequence's end, into the next one. Such keys lie ahead of every query, and such queries
have an infinite `log_sum`, so both get weights of zero. But zero times a NaN or an infinity is a NaN. So a program
whose result is not finite computes it again with those rows set to zero, which is too slow to do always. Without the
copy engine, loads stop at the sequence's end.
"""
