"""Reference problems and scoring functions, shared by gpfem's tests and benchmarks.

This package needs SymPy, from the extra ``gpfem[test]``. ``import gpfem`` does not import it, and
its names may change between releases.

- `domains`, `equations`: meshes, and problems whose data follow from their exact solution.
- `scalar`, `elastic`, `engineering`, `elements`: the reference problems; `catalog` finds them.
- `scoring`, `field_scoring`: a posterior's coverage and effectivity.
- `exact_error`, `adaptivity`, `sensors`: the accuracy of `adapt`, `corrected` and `condition`.
- `kernel_oracle`: the posterior under a kernel prior, from dense matrices.
"""
