"""The Python ends of distilling, which needs a block's inputs and outputs and not its weights.

`capture` caches those for the C++ `distill`, `check` recomputes the errors that it reports, and
`splicing` puts its experts in the model.
"""
