"""The explorer as one HTML file that needs no kernel and no network, and whose policy forbids any request."""

import base64
import hashlib

from explorer.analysis.wording import listed, printable
from explorer.drawing.figures import FIGURES
from explorer.widgets import bundle
from explorer.widgets.parts import Parts
from explorer.widgets.payload import page_payload
from explorer.widgets.static import template


def page(parts: Parts, summary_html: str) -> str:
    script = bundle.script("page.js") + 'modules["page.js"].open();\n'
    has_figures = any(draw(model) for model in parts.models for draw in FIGURES.values())
    return template("page.html").render(
        title=printable(listed(list(dict.fromkeys(model.history.model for model in parts.models)))),
        summary=summary_html,
        style=bundle.style(),
        payload=page_payload(parts),
        plotly=bundle.plotly_script() if has_figures else "",
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
