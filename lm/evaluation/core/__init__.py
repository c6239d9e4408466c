"""CORE: DCLM's aggregate of 22 tasks (Li et al. 2024), as nanochat's evaluator measures it."""
