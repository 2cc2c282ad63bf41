"""The inference engine: it batches many requests onto one compiled program.

`engine.py` has the loop, `requests.py` and `options.py` what callers give and get, and `jobs.py` a
request's progress. Logits are the only tensor that this package touches.
"""
