"""Pictures of a report: graphs through an FxGraphDrawer subclass, and plotly figures."""
