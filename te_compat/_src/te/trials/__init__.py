"""Trials: before a kernel is used, a small call of the same kind is compared with the reference.

`kinds` shrinks a call, `problems` draws its input, `running` runs it on one device, and `verdicts`
keeps the outcome, so that each kind is tried once on a machine.
"""
