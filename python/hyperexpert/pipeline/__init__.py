"""The one walk over a model's layers, and what a long job needs around it.

The `Driver` takes batches through the model a layer at a time, so that only one layer's weights
need be in memory. A method gives it a pass: a function that is called at each layer.
"""
