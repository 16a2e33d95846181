"""A self-contained HTML page that records the verification of a solution."""

import base64
import io
import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .staging import stage_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LIBRARIES = "gpfem", "scikit-fem", "numpy", "scipy", "rslab"
_FIGURE_DPI = 110  # sharp at the page's width, at about 200 kB each


class Section(NamedTuple):
    """A heading, then text, tables whose first row is their header, and figures with captions."""

    title: str
    paragraphs: Sequence[str] = ()
    tables: Sequence[Sequence[Sequence[str]]] = ()
    figures: Mapping[str, Figure] | None = None


def render_tables(sections: Sequence[Section]) -> str:
    """The text and tables of `sections`, as an HTML fragment for a notebook."""
    return _render_template("sections.html", sections=[s._asdict() for s in sections])


def write_report(path: str | os.PathLike[str], title: str, sections: Sequence[Section]) -> None:
    """Write `sections` and the versions of the libraries, whole or not at all."""
    from importlib.metadata import packages_distributions

    installed = {name.lower() for names in packages_distributions().values() for name in names}
    versions = [(name, version(name)) for name in _LIBRARIES if name in installed]
    software = [("Component", "Version"), ("Python", platform.python_version()), *versions]
    content = [
        s._asdict() | {"figures": {k: _encode_figure(f) for k, f in (s.figures or {}).items()}}
        for s in (*sections, Section("Software", tables=[software]))
    ]
    with stage_output(Path(path), ".html") as temporary_path:
        page = _render_template("report.html", title=title, sections=content)
        temporary_path.write_text(page, encoding="utf-8")


def _render_template(name: str, **context: object) -> str:
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(name).render(context)


def _encode_figure(figure: Figure) -> str:
    """The figure as a PNG in base 64. It is then closed."""
    import matplotlib.pyplot as plt

    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=_FIGURE_DPI)
    plt.close(figure)
    return base64.b64encode(stream.getvalue()).decode()
