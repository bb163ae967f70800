"""The task scheduler that runs every parallel kernel."""
