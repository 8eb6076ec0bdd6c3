"""A Jupyter server extension that hands the views' script and style to the JupyterLab extension.

A saved notebook has no kernel to ask for them. It imports no torch, so the server starts as quickly as before.
"""

from jupyter_server.base.handlers import APIHandler
from jupyter_server.serverapp import ServerApp
from jupyter_server.utils import url_path_join
from tornado.web import authenticated

from explorer.widgets import bundle


class ViewsHandler(APIHandler):
    @authenticated
    def get(self) -> None:
        script = bundle.script("app.js") + 'export default modules["app.js"];\n'
        self.finish({"script": script, "style": bundle.style()})


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(app: ServerApp) -> None:
    address = url_path_join(app.web_app.settings["base_url"], "compile-explorer", "views")
    app.web_app.add_handlers(".*$", [(address, ViewsHandler)])
