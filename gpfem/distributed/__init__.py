"""Error bars on scikit-fem's distributed meshes. Importing a module needs petsc4py and mpi4py.

Every rank runs the serial estimator on its part of the mesh. This package supplies the operations
that involve other ranks: the mesh's `Partition`, the assembly into PETSc, and the solvers.

A vector holds an entry for each DOF of the rank's part, in one of two conventions:

- *Values*, such as a solution, are equal on all ranks that share a DOF.
- *Loads*, such as a residual or a functional's weights, are the sum of the ranks' entries.

A matrix maps values to loads, and a solver maps loads to values. Interpolation acts on values and
its transpose on loads, both without communication. The product of a load and values is the sum of
the ranks' products.
"""
