"""The HTML report, its charts, drift measurement and model summaries."""
