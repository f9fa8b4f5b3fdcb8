"""What a command leaves behind: the model folder, with its record, its card and its report."""
