"""The refusal of a problem that cannot be identified."""

from ...errors import EstimationError


class UnrecognisedError(EstimationError):
    """The matrices do not determine the problem behind them."""

    def __str__(self) -> str:
        return (
            f"gpfem cannot recognise the problem from its matrices: {self.args[0]}. The solution "
            "is right; for error bars, pass the lines that assemble it as a function:\n\n"
            "    def system(basis):\n"
            "        return condense(a.assemble(basis), f.assemble(basis), D=basis.get_dofs())\n\n"
            "    u = gpfem.solve(system, basis=basis)"
        )
