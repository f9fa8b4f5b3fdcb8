"""Shrinking: smaller blocks, made from the teacher's own weights. `method` has the five steps.

Neurons are removed by Optimal Brain Surgeon (Hassibi and Stork, 1992), a whole neuron at a time as
in ZipLM (Kurtic, Frantar and Alistarh, 2023), with errors weighed by the Fisher matrix.
"""
