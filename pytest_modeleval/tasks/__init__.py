"""Tasks define a dataset's rows, the prompt and the scorer.

Each built-in task has one module. `definition` and `custom` implement the tasks that users define, and `dataset`,
`discovery` and `sample_store` load the samples.
"""
