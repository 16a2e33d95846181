"""Pictures by matplotlib, which needs neither a display nor OpenGL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import Axes3D
from mpl_toolkits.mplot3d.art3d import Line3DCollection, Poly3DCollection

from ..gp.checks import get_interval_quantile
from ..random_field import RandomField
from .dataset import (
    MAX_ORDER,
    Dataset,
    build_dataset,
    collect_fields,
    get_cell_order,
    get_component,
)

if TYPE_CHECKING:
    import pyvista

_SUBCELL_COUNTS = {1: 2_000, 2: 50_000, 3: 200_000}  # by dimension; enough for a smooth picture
_MAX_ELEVATED_CELLS = 100_000  # above this, cells are too small to show values between nodes
_Z95 = get_interval_quantile(0.95)
_LIGHT_DIRECTION = np.array([0.25, -0.55, 0.8])  # from above, near the default camera
_AMBIENT_LIGHT, _DIFFUSE_LIGHT = 0.7, 0.375  # fractions of a colour; weak, to keep it readable
# Grid steps across the body, and an offset in steps that keeps round coordinates off a tie.
_HASH_STEPS, _HASH_OFFSET = 1e8, 0.3
_MIN_ASPECT, _MAX_ASPECT = 0.3, 1.3  # height over width of a panel
_PANEL_WIDTH, _AXES_WIDTH, _MARGIN, _PANEL_HEIGHT_3D = 5.4, 3.7, 0.8, 4.2  # inches

type Shapes = dict[str, tuple[int, ...]]  # of each field's values, by the prefix of its arrays


def plot_field(source: RandomField, samples: int, cut: bool) -> Figure:
    """Draw a posterior. See `Posterior.plot`."""
    mesh = source.field.trial.mesh
    dim, count = mesh.dim(), mesh.nelements
    # One order above the solution's shows the interval between its nodes.
    order = max(
        int((_SUBCELL_COUNTS[dim] / count) ** (1 / dim)),
        get_cell_order(source.field) + (count < _MAX_ELEVATED_CELLS),
    )
    is_graph = mesh.gdim() == 1
    data = build_dataset(
        source, 1, False, order=min(order, MAX_ORDER), samples=samples if is_graph else 0
    )
    shapes = {prefix: field.shape for prefix, field in collect_fields(source.field).items()}
    if is_graph:
        return _plot_graphs(data, shapes, samples)
    return _plot_colour_maps(data, shapes, dim, mesh.gdim(), cut and dim == 3)


def _split_components(
    arrays: Mapping[str, np.ndarray], name: str, shapes: Shapes
) -> dict[str, np.ndarray]:
    """Return the real scalar parts, (n,), of the array `name`, by the suffix of their label."""
    out, real = {}, name == "std" or not any("_imag" in key for key in arrays.keys())  # noqa: SIM118
    for kind, suffix in ({"": ""} if real else {", real": "_real", ", imaginary": "_imag"}).items():
        for number, (prefix, shape) in enumerate(shapes.items()):
            for index in np.ndindex(shape):
                label = "".join(f"[{i}]" for i in index) if np.prod(shape) > 1 else ""
                label += f" of field {number}" if len(shapes) > 1 else ""
                out[label + kind] = get_component(arrays, prefix + name + suffix, shape, index)
    return out


def _plot_graphs(data: Dataset, shapes: Shapes, samples: int) -> Figure:
    """Draw the mean with its credible interval; and below, the interval about zero."""
    cells = data.cells[np.argsort(data.points[data.cells[:, 0], 0])]
    ends = np.flatnonzero(cells[:, 1] != np.roll(cells[:, 0], -1))

    def order_values(values: np.ndarray) -> np.ndarray:
        """Order `values` from left to right, with NaN after each connected component."""
        tails = np.column_stack([values[cells[ends, 1]], np.full(len(ends), np.nan)])
        return np.insert(values[cells[:, 0]], np.repeat(ends + 1, 2), tails.ravel())

    x, stds = order_values(data.points[:, 0]), _split_components(data.point_data, "std", shapes)
    means = _split_components(data.point_data, "mean", shapes)
    draws = [_split_components(data.point_data, f"sample_{i}", shapes) for i in range(samples)]
    band = "95% band" if len(means) == len(stds) else "±1.96 std"
    size = 3 + 4 * len(means), 5.5
    figure, axes = plt.subplots(
        2, len(means), figsize=size, sharex=True, squeeze=False, layout="constrained"
    )
    for (label, values), (top, bottom) in zip(means.items(), axes.T, strict=True):
        mean, half_width = order_values(values), _Z95 * order_values(stds[label.partition(",")[0]])
        for ax, centre in (top, mean), (bottom, 0 * mean):
            ax.plot(x, centre, "C0", label="mean", zorder=3)
            ax.fill_between(
                x, centre - half_width, centre + half_width, color="C0", alpha=0.25, label=band
            )
            for i, draw in enumerate(draws):
                y = order_values(draw[label]) - mean + centre
                ax.plot(x, y, "C1", linewidth=0.8, label=None if i else "samples")
        top.set(ylabel=f"u{label}")
        bottom.set(xlabel="x", ylabel="difference from the mean")
    axes[0, 0].legend()
    return figure


def _extract_surface(data: Dataset, cut: bool, is_solid: bool) -> pyvista.PolyData:
    """Return the visible triangles; with `cut`, without the quarter that faces the camera."""
    from pyvista import wrap
    from vtkmodules.vtkFiltersGeometry import vtkGeometryFilter

    grid = replace(data, cell_data={}).to_pyvista()
    if cut:
        x, y, _ = (data.points - grid.center).T
        grid.point_data["depth"] = np.minimum(x, -y)
        grid = grid.clip_scalar(scalars="depth", value=0.0)
    surface_filter = vtkGeometryFilter()
    surface_filter.SetInputData(grid)
    surface_filter.Update()
    faces = wrap(surface_filter.GetOutput())
    if is_solid:
        # The cells of a discontinuous field share no points, so their inner faces come in pairs.
        centres = (faces.cell_centers().points - faces.center) / faces.length
        keys = np.rint(_HASH_STEPS * centres + _HASH_OFFSET) @ np.array([1, np.pi, np.e])
        _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
        faces = faces.remove_cells(counts[inverse] > 1)
    return faces.triangulate()


def _plot_colour_maps(data: Dataset, shapes: Shapes, dim: int, gdim: int, cut: bool) -> Figure:
    """Draw the mean beside the standard deviation, a row for each component."""
    points, cells, arrays = data.points, data.cells, data.point_data
    if dim > 1:
        surface = _extract_surface(data, cut, dim == 3)
        points, cells, arrays = (
            np.asarray(surface.points),
            surface.regular_faces,
            surface.point_data,
        )
    panels = []
    for name, colour_map in ("mean", "viridis"), ("std", "YlOrRd"):
        visible = _split_components(arrays, name, shapes)
        # The colours span the entire field, also where it is hidden.
        for label, all_values in _split_components(data.point_data, name, shapes).items():
            limits = Normalize(all_values.min() if name == "mean" else 0, all_values.max())
            panels.append((name + label, visible[label], ScalarMappable(limits, colour_map)))
    width = sum(int(np.prod(shape)) for shape in shapes.values())
    extent, columns = np.ptp(points, axis=0), len(panels) // width
    aspect = np.clip(extent[1] / (extent[0] or extent.max()), _MIN_ASPECT, _MAX_ASPECT)
    height = _PANEL_HEIGHT_3D if gdim == 3 else _MARGIN + _AXES_WIDTH * aspect
    figure = plt.figure(figsize=(_PANEL_WIDTH * columns, height * width), layout="compressed")
    axes = figure.subplots(width, columns, subplot_kw={"projection": "3d" if gdim == 3 else None})
    for ax, (label, values, scale) in zip(axes.T.ravel(), panels, strict=True):
        if gdim == 3:
            figure.colorbar(scale, ax=ax, label=label, shrink=0.7, pad=0.1)
        else:
            figure.colorbar(scale, ax=ax, label=label)
        if dim == gdim == 2:
            style = {"cmap": scale.cmap, "norm": scale.norm, "rasterized": True}
            ax.tripcolor(*points.T[:2], cells, values, shading="gouraud", **style)
            ax.margins(0)
        else:
            colours = np.asarray(scale.to_rgba(values[cells].mean(axis=1)))[:, :3]
            (_draw_segments if dim == 1 else _draw_triangles)(ax, points[cells, :gdim], colours)
        ax.set(**{f"{axis}label": axis for axis in "xyz"[:gdim]}, aspect="equal")
        for axis, length in zip("xyz"[:gdim], extent / extent.max(), strict=False):
            ax.locator_params(axis, nbins=2 + int(3 * length))
    return figure


def _draw_segments(ax: Axes3D, ends: np.ndarray, colours: np.ndarray) -> None:
    """Draw the segments (n, 2, 2 or 3) of a curve."""
    collection = Line3DCollection(ends) if ends.shape[2] == 3 else LineCollection(list(ends))
    collection.set(color=colours, linewidth=3, capstyle="round")
    if ends.shape[2] == 3:
        ax.add_collection3d(collection)
    else:
        ax.add_collection(collection)
        ax.autoscale_view()


def _draw_triangles(ax: Axes3D, corners: np.ndarray, colours: np.ndarray) -> None:
    """Draw triangles (n, 3, 3), shaded just enough to show the shape."""
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    lengths = np.maximum(np.linalg.norm(normals, axis=1), np.finfo(float).tiny)
    brightness = _AMBIENT_LIGHT + _DIFFUSE_LIGHT * abs(normals @ _LIGHT_DIRECTION) / lengths
    colours = colours * np.minimum(brightness, 1)[:, None]
    # Without antialiasing, no seams show between the triangles.
    ax.add_collection3d(
        Poly3DCollection(corners, facecolors=colours, antialiased=False, rasterized=True)
    )
