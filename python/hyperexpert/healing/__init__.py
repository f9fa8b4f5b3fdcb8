"""Healing: trains a shrunk model's blocks together, on the KL to its teacher's predictions.

It is knowledge distillation (Hinton, Vinyals and Dean, 2015). `training` has the steps, and
`stages` feeds them rounds of text and keeps checkpoints.
"""
