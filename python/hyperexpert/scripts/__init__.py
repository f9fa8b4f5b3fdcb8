"""The programs that examples/pytorch/ forwards to. None needs the compiled engine."""
