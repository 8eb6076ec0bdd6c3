"""The views of a report. The widget, the offline page and the JupyterLab extension all run `app.js`."""
