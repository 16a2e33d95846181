"""Error estimators. `base` has their interface, and `select` chooses one."""
