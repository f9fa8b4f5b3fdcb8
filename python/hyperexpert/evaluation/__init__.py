"""Evaluation: a model beside its teacher, and beside simpler ways to the same size.

Each row of the table is a `Variant`. `baselines` makes those that prune or drop, and `quantization`
those that round.
"""
