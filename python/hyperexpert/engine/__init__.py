"""The Python side of the C++ library, which is compiled as `hyperexpert._engine`.

`fitting` hands it tensors to choose neurons and train students on, and `kernels` lends its products
and attention to a PyTorch model. The ops that model folders import are in `hyperexpert.ops`.
"""
