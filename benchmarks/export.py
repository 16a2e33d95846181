"""Time `Posterior.save` on a million cells against meshio's write of the same arrays.

Run as ``python benchmarks/export.py [--cells N] [--dim 2|3]``. Times are CPU seconds. "First" is
the first save of a posterior, which also computes its variances and errors.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import meshio
import skfem
from skfem.models import laplace, mass

import gpfem
from gpfem.testing.domains import create_cube, create_square


def assemble_system(basis: skfem.Basis) -> tuple:
    load = skfem.LinearForm(lambda v, w: w.x[0] * w.x[1] * v)
    return (laplace.assemble(basis) + mass.assemble(basis)), load.assemble(basis)


def measure_seconds(write: Callable[[Path], object], path: Path, repeats: int = 2) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        write(path)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=10**6)
    parser.add_argument("--dim", type=int, default=2, choices=[2, 3])
    args = parser.parse_args()
    n = round((args.cells / (4 * args.dim - 6)) ** (1 / args.dim))
    mesh = create_square(n) if args.dim == 2 else create_cube(n)
    posterior = gpfem.solve(assemble_system, basis=skfem.Basis(mesh, mesh.elem())).posterior
    with TemporaryDirectory() as directory:
        path = Path(directory, "u.vtu")
        first = measure_seconds(posterior.save, path, 1)
        reference = meshio.read(path)
        print(f"{mesh.nelements:,} cells. First .vtu: {first:.2f}\n")
        print("| File | meshio | save | Ratio | meshio, MB | save, MB |\n" + "|---" * 6 + "|")
        for suffix in ".vtu", ".vtk", ".xdmf":
            times, sizes = [], []
            for write in reference.write, posterior.save:
                with TemporaryDirectory() as output_directory:
                    times.append(measure_seconds(write, Path(output_directory, "u" + suffix)))
                    sizes.append(
                        sum(file.stat().st_size for file in Path(output_directory).iterdir()) / 1e6
                    )
            row = [f"{t:.2f}" for t in (*times, times[1] / times[0])] + [f"{s:.0f}" for s in sizes]
            print("|", " | ".join([suffix, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
