"""Speed, memory and iteration counts on a distributed mesh, for Poisson's problem on P1 tetrahedra.

Run ``python benchmarks/distributed.py [unknowns]`` in an environment with petsc4py, on Linux. It
starts mpiexec itself: one and two ranks at that size, and two ranks at a tenth of it.

The time and the memory are those of the basis, `gpfem.solve`, the posterior and `std`. scikit-fem
first builds and partitions the whole mesh on rank 0; that is reported separately.
"""

import ctypes
import json
import logging
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import skfem
from skfem.models import laplace

DEFAULT_UNKNOWNS, PROJECTED_UNKNOWNS = 500_000, 100_000_000
MIN_SPEEDUP, MAX_MEMORY_RATIO, MAX_ITERATION_GROWTH = 1.6, 0.6, 1.5
MPIEXEC = [Path(sys.executable).with_name("mpiexec"), "-hosts", "127.0.0.1", "-iface", "lo"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "UCX_TLS": "self,sm"}


def evaluate_exact(x):
    return np.sin(np.pi * x[0]) * np.sin(np.pi * x[1]) * np.sin(np.pi * x[2])


def assemble_system(basis):
    load = skfem.LinearForm(lambda v, w: w.f * v)
    source = 3 * np.pi**2 * evaluate_exact(np.asarray(basis.global_coordinates()))
    return skfem.enforce(
        laplace.assemble(basis), load.assemble(basis, f=source), D=basis.get_dofs()
    )


def read_memory(name):
    """In GB: VmRSS is the resident memory, and VmHWM its peak."""
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024e-9


class IterationCounter(logging.Handler):
    """The most iterations of a solve, by the space and the tolerance."""

    def __init__(self):
        super().__init__()
        self.counts = {}

    def emit(self, record):
        if record.msg.endswith("iterations") and record.levelno == logging.DEBUG:
            space, _, rtol, count = record.args
            key = f"{space} space, rtol {rtol:.0e}"
            self.counts[key] = max(count, self.counts.get(key, 0))


def measure_on_ranks(unknowns):
    from mpi4py import MPI

    import gpfem

    counter, logger = IterationCounter(), logging.getLogger("gpfem.distributed.solvers")
    logger.addHandler(counter)
    logger.setLevel(logging.DEBUG)
    library_memory, grid = read_memory("VmRSS"), np.linspace(0, 1, int(np.ceil(np.cbrt(unknowns))))
    times = [time.perf_counter()]
    mesh = skfem.distribute(lambda: skfem.MeshTet.init_tensor(grid, grid, grid))
    partition_memory = read_memory("VmHWM")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    MPI.COMM_WORLD.Barrier()
    times.append(time.perf_counter())
    basis = skfem.Basis(mesh, skfem.ElementTetP1())
    u = gpfem.solve(assemble_system, basis=basis, solver=skfem.solver_petsc("cg", "gamg", 1e-10))
    times.append(time.perf_counter())
    std = u.posterior.std()
    MPI.COMM_WORLD.Barrier()
    times.append(time.perf_counter())
    peak_memory = read_memory("VmHWM")
    is_inner = np.isin(np.arange(basis.N), basis.get_dofs().all(), invert=True)
    is_covered = abs(evaluate_exact(basis.doflocs) - u) <= 1.96 * std
    result = {
        "unknowns": len(grid) ** 3,
        "times": np.diff(times).tolist(),
        "memory": skfem.allreduce(peak_memory, "max"),
        "partition_memory": partition_memory,
        "library_memory": library_memory,
        "iterations": counter.counts,
        "coverage": skfem.allreduce(is_covered[is_inner].sum()) / skfem.allreduce(is_inner.sum()),
    }
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(result))


def run_job(unknowns, rank_count):
    command = [*MPIEXEC, "-n", str(rank_count), sys.executable, __file__, str(unknowns), "--rank"]
    result = json.loads(subprocess.check_output(command, env=os.environ | ENVIRONMENT))
    partition, solve, posterior = result["times"]
    print(
        f"| {result['unknowns']:,} | {rank_count} | {solve:.1f} | {posterior:.1f} | "
        f"{result['memory']:.2f} | {result['coverage']:.1%} | {partition:.1f} | "
        f"{result['partition_memory']:.2f} |",
        flush=True,
    )
    return result | {"time": solve + posterior}


def print_report(unknowns):
    print(
        "| Unknowns | Ranks | Solve, s | Posterior, s | Peak a rank, GB | Vertex coverage ", end=""
    )
    print("| Partitioning, s | Its peak, GB |\n" + "|---" * 8 + "|")
    small, one, two = run_job(unknowns // 10, 2), run_job(unknowns, 1), run_job(unknowns, 2)
    print(f"\nSpeedup on two ranks: {one['time'] / two['time']:.2f} (target ≥ {MIN_SPEEDUP})")
    print(f"Memory a rank: {two['memory'] / one['memory']:.2f} (target ≤ {MAX_MEMORY_RATIO})")
    size_ratio, growths = two["unknowns"] / small["unknowns"], [1.0]
    for name in sorted(small["iterations"].keys() & two["iterations"].keys()):
        before, after = small["iterations"][name], two["iterations"][name]
        growths.append(after / before)
        print(
            f"Iterations in the {name}: {before} to {after} at {size_ratio:.1f} times the size, "
            f"{after / before:.2f} (target ≤ {MAX_ITERATION_GROWTH})"
        )
    # Each rank keeps its share, and all of the time grows as the fastest-growing count does.
    factor = PROJECTED_UNKNOWNS / two["unknowns"]
    rank_count = int(np.ceil(2 * factor))
    growth = max(growths) ** (np.log(factor) / np.log(size_ratio))
    partition_memory = factor * (two["partition_memory"] - two["library_memory"])
    print(
        f"\nProjection, not measured, for {PROJECTED_UNKNOWNS:,} unknowns: {rank_count} ranks of "
        f"{two['memory']:.1f} GB, {rank_count * two['memory']:,.0f} GB in all, and "
        f"{two['time']:.0f} to {growth * two['time']:.0f} s without the cost of a network. "
        f"scikit-fem's partitioning on rank 0 would take {partition_memory:,.0f} GB."
    )


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_UNKNOWNS
    measure_on_ranks(size) if "--rank" in sys.argv else print_report(size)
