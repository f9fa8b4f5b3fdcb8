"""Calibration data: the tokens that students are fitted on.

`documents` reads the user's files, and `windows` cuts them into sequences. `writing` has the
teacher write text of its own, and `data` mixes both kinds and holds some out. The result is
`examples`, in batches.
"""
