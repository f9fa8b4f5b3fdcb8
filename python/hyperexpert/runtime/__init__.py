"""What a model folder carries: the block, the families, and the class that loads the model.

These files are copied side by side into every shrunk folder, and must run there with nothing but
torch and transformers. So they import only each other.
"""
