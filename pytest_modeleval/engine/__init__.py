"""Runs cells against models and turns the replies into results. `engine.Engine` is the entry point.

Planning is pure: `cells`, `records`, `policy`, `requests`, `planner` and `cost`.
Execution does all model I/O: `executor` runs a batch, `cell_execution` a cell's phases, and `dispatcher` concurrent
requests, on the model that `model_manager` loads.
Results come from `scoring`, `aggregation` and `gate`.
"""
