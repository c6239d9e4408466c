"""`lm check`: the fast paths that this machine would take, each compared with the plain one.

`suite.py` lists the checks and runs them, `measures.py` says how far apart two results may be, and
`report.py` words the verdicts.
"""
