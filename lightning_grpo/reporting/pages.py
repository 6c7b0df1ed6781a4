"""Fills in the HTML pages. Each is one file, with no script and nothing to fetch."""

import jinja2

from lightning_grpo.errors import visible
from lightning_grpo.reporting.entries import number
from lightning_grpo.reporting.settings import Settings, as_yaml, shareable


def render_page(template: str, title: str, settings: Settings, **content: object) -> str:
    """One of the pages in `templates/`. All that goes in is escaped."""
    loader = jinja2.PackageLoader("lightning_grpo.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"visible": visible, "number": number}
    shown_settings = as_yaml(settings) if settings else None
    return environment.get_template(template).render(title=shareable(title), settings=shown_settings, **content)
