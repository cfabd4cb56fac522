"""Adaptation: detect modes, warm up, list candidates, select one, and freeze it.

`pipeline` runs those stages in that order, and `config` holds their thresholds. No move adapts
itself once the schedule is frozen.
"""
