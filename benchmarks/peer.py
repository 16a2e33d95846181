"""Solution and bars from matrices, against the least that gives NGSolve a pointwise error estimate.

Usage: python benchmarks/peer.py [keywords that a case's name must contain]

Both start from the assembled system on the same mesh, and use two threads. NGSolve factorises it,
assembles one degree higher, and runs two-level conjugate gradients. Each time is the best of three.
"""

import sys
from time import perf_counter

import ngsolve as ng
import numpy as np
import skfem
from netgen.meshing import Mesh as NetgenMesh
from ngsolve.krylovspace import CGSolver
from skfem.models import laplace
from skfem.models.elasticity import linear_elasticity
from speed import P1, P2, TET, assemble_load, create_tet_mesh

import gpfem
from gpfem.linalg.cache import solver_cache
from gpfem.linalg.solvers import create_solver
from gpfem.testing.domains import create_unstructured_square

CASES = {
    "2D P1, 10,000": (create_unstructured_square, 99, P1),
    "2D P1, 250,000": (create_unstructured_square, 499, P1),
    "2D P2, 250,000": (create_unstructured_square, 250, P2),
    "3D P1, 40,000": (create_tet_mesh, 33, TET),
    "3D P2 elasticity, 28,000": (create_tet_mesh, 10, skfem.ElementVector(skfem.ElementTetP2())),
}
# The fewest back-substitutions: the solution, four for ê, two for other modes, and the probes.
SOLVED_COLUMNS = *[1] * 7, 16


def convert_mesh(mesh):
    dim, other = mesh.dim(), NetgenMesh(dim=mesh.dim())
    other.AddPoints(np.ascontiguousarray(mesh.p.T))
    for d, cells in (dim, mesh.t), (dim - 1, mesh.facets[:, mesh.boundary_facets()]):
        region = other.AddRegion("all", dim=d)
        other.AddElements(d, region, np.ascontiguousarray(cells.T, np.int32), base=0)
    return ng.Mesh(other)


def build_forms(mesh, degree, is_vector):
    """The space, and the unassembled forms of the problem that `measure_gpfem` solves."""
    space = (ng.VectorH1 if is_vector else ng.H1)(mesh, order=degree, dirichlet="all")
    (u, v), f = space.TnT(), ng.sin(3 * ng.x + 1) * ng.cos(2 * ng.y)
    if is_vector:
        strains = ng.Sym(ng.Grad(u)), ng.Sym(ng.Grad(v))
        energy, load = 2 * ng.InnerProduct(*strains) + ng.div(u) * ng.div(v), f * (v[0] + v[1])
    else:
        energy, load = ng.grad(u) * ng.grad(v), f * v
    a, b = ng.BilinearForm(space, symmetric=True), ng.LinearForm(space)
    a += energy * ng.dx
    b += load * ng.dx
    return space, a, b


def measure_peer(mesh, degree, is_vector):
    """Seconds, and the L2 norm of the estimated error."""
    space, a, b = build_forms(mesh, degree, is_vector)
    a.Assemble(), b.Assemble()
    start, u = perf_counter(), ng.GridFunction(space)
    inverse = a.mat.Inverse(space.FreeDofs(), inverse="sparsecholesky")
    u.vec.data = inverse * b.vec
    enriched, a, b = build_forms(mesh, degree + 1, is_vector)
    a.Assemble(), b.Assemble()
    P = ng.ConvertOperator(space, enriched, geom_free=True)
    preconditioner = P @ inverse @ P.T + a.mat.CreateSmoother(enriched.FreeDofs())
    error, residual = ng.GridFunction(enriched), (b.vec - a.mat * (P * u.vec)).Evaluate()
    error.vec.data = CGSolver(a.mat, preconditioner, tol=1e-2) * residual
    return perf_counter() - start, np.sqrt(ng.Integrate(ng.InnerProduct(error, error), mesh))


def measure_gpfem(mesh, element, is_vector):
    """The same, on a new basis and with no factorisation to reuse."""
    solver_cache.clear()
    basis = skfem.Basis(mesh, element)
    A = (linear_elasticity() if is_vector else laplace).assemble(basis)
    arguments = skfem.condense(A, assemble_load(basis), D=basis.get_dofs())
    start = perf_counter()
    posterior = gpfem.solve(*arguments, basis=basis).posterior
    posterior.std()
    return perf_counter() - start, posterior.error()


def measure_floor(basis, is_vector):
    """Seconds in the sparse solver: no compiled kernel could shorten these."""
    A = (linear_elasticity() if is_vector else laplace).assemble(basis)
    A, times = skfem.condense(A, D=basis.get_dofs(), expand=False), []
    for _ in range(3):
        solver_cache.clear()
        start = perf_counter()
        solver = create_solver(A, basis.mesh.dim())
        for column_count in SOLVED_COLUMNS:
            solver.solve(np.ones((A.shape[0], column_count)))
        times.append(perf_counter() - start)
    return min(times)


def main(keywords):
    ng.SetNumThreads(2)
    print("| Unknowns | NGSolve | gpfem | Of that, in rslab | Ratio of the estimated errors |")
    print("|---" * 5 + "|")
    for name, (create_mesh, size, element) in CASES.items():
        if not all(word in name for word in keywords):
            continue
        mesh, is_vector = create_mesh(size), isinstance(element, skfem.ElementVector)
        other, basis = convert_mesh(mesh), skfem.Basis(mesh, element)
        with ng.TaskManager():
            peer = min(measure_peer(other, element.maxdeg, is_vector) for _ in range(3))
        seconds, error = min(measure_gpfem(mesh, element, is_vector) for _ in range(3))
        ratios = f"{seconds / peer[0]:.2f}× | {measure_floor(basis, is_vector) / peer[0]:.2f}×"
        print(f"| {name} | {peer[0]:.2f} s | {ratios} | {error / peer[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
