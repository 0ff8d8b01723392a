"""Text and HTML representations built from one table of fields."""

from html import escape


class Summarised:
    """Mixin that derives ``repr`` and the notebook's HTML from ``summary``."""

    def summary(self) -> dict[str, object]:
        """Return the fields to display, by name."""
        raise NotImplementedError

    def __repr__(self) -> str:
        rows = [f"  {name}: {value}" for name, value in self.summary().items()]
        return "\n".join([type(self).__name__, *rows])

    def _repr_html_(self) -> str:
        style = 'style="text-align:left"'
        rows = "".join(
            f"<tr><th {style}>{escape(name)}</th><td {style}>{escape(str(value))}</td></tr>"
            for name, value in self.summary().items()
        )
        # These classes stop MathJax from interpreting dollar signs in labels.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{type(self).__name__}</b><table>{rows}</table></div>'
