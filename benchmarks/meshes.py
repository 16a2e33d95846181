"""Time `load_mesh` on a million cells against the library that parses the file.

Run as ``python benchmarks/meshes.py [--cells N] [--skfem]``. It needs ``gpfem[gmsh]``.
Times are CPU seconds, child processes included, and the best of three runs.
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import gmsh
import meshio
import skfem

import gpfem

GMSH_FILES = {
    "4.1 binary.msh": (4.1, 1),
    "4.1 text.msh": (4.1, 0),
    "2.2 text.msh": (2.2, 0),
    "4.2 text.msh": (4.2, 0),
    "Abaqus.inp": (4.1, 0),
    "Medit.mesh": (4.1, 0),
}


def write_box(directory: Path, dim: int, cells: int) -> list[Path]:
    """Save a square of triangles or a cube of tetrahedra, with groups, in each format."""
    gmsh.clear()
    if dim == 2:
        gmsh.model.occ.addRectangle(0, 0, 0, 1, 1)
    else:
        gmsh.model.occ.addBox(0, 0, 0, 1, 1, 1)
    gmsh.model.occ.synchronize()
    for _, curve in gmsh.model.getEntities(1):
        gmsh.model.mesh.setTransfiniteCurve(curve, round((cells / (4 * dim - 6)) ** (1 / dim)) + 1)
    for _, surface in gmsh.model.getEntities(2):
        gmsh.model.mesh.setTransfiniteSurface(surface)
    if dim == 3:
        gmsh.model.mesh.setTransfiniteVolume(1)
    gmsh.model.addPhysicalGroup(dim, [1], name="body")
    for _, side in gmsh.model.getEntities(dim - 1):
        gmsh.model.addPhysicalGroup(dim - 1, [side], name=f"side{side}")
    gmsh.model.mesh.generate(dim)
    for name, (version, binary) in GMSH_FILES.items():
        gmsh.option.setNumber("Mesh.MshFileVersion", version)
        gmsh.option.setNumber("Mesh.Binary", binary)
        gmsh.write(str(directory / name))
    mesh = meshio.gmsh.read(directory / "4.1 binary.msh")
    tags = {"tag": mesh.cell_data["gmsh:physical"]}
    meshio.Mesh(mesh.points, mesh.cells, cell_data=tags).write(directory / "VTU.vtu")
    return [directory / name for name in [*GMSH_FILES, "VTU.vtu"]]


def read_with_library(path: Path) -> None:
    if path.name.startswith("4.2"):
        gmsh.open(str(path))
    else:
        meshio.read(path, "gmsh" if path.suffix == ".msh" else None)


def measure_seconds(read: Callable[[Path], object], path: Path, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = sum(os.times()[:4])
        read(path)
        times.append(sum(os.times()[:4]) - start)
    return max(min(times), 0.01)  # the clock's resolution


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=10**6)
    parser.add_argument("--skfem", action="store_true", help="time Mesh.load_gmsh too (slow)")
    args = parser.parse_args()
    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Terminal", 0)
    print("| Cells | File | Library | load_mesh | Ratio | load_gmsh |\n" + "|---" * 6 + "|")
    for dim, kind in (2, "triangles"), (3, "tetrahedra"):
        with TemporaryDirectory() as directory:
            for path in write_box(Path(directory), dim, args.cells):
                baseline, elapsed = (
                    measure_seconds(read_with_library, path),
                    measure_seconds(gpfem.load_mesh, path),
                )
                timed = args.skfem and path.stem.startswith("4.1")
                other = f"{measure_seconds(skfem.Mesh.load_gmsh, path, 1):.2f}" if timed else "–"
                row = (
                    kind,
                    path.stem,
                    f"{baseline:.2f}",
                    f"{elapsed:.2f}",
                    f"{elapsed / baseline:.1f}",
                    other,
                )
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
