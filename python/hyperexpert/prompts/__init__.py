"""The data of a model for one job: the user's prompts, and the teacher's answers to them.

`reading` takes them from files and holds some out. `answering` makes examples of them, and
`variation` changes their words, so that a model learns the job and not the records. `record`
remembers which prompts a model has seen.
"""
