"""Inputs that may enter a problem nonlinearly, on any element.

Each input is a function of standard normal coordinates ξ (`expansions`). A `ForwardModel` solves
for given ξ (`forward`). The solution is linearised in ξ, over the prior's range or the posterior's
(`linearization`), around the most probable ξ (`calibration`), which gives a `JointPrior` (`model`).
"""
