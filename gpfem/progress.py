"""Progress bars."""

from tqdm.auto import tqdm

_PROGRESS_DELAY = 2  # seconds of work before progress is shown


def create_progress_bar(
    is_shown: bool, description: str, total: int | None = None, unit: str = "mesh"
) -> tqdm:
    """A bar that appears only on a terminal or in a notebook, and only once the work is long."""
    disable = None if is_shown else True
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        delay=_PROGRESS_DELAY,
        leave=False,
        disable=disable,
    )
