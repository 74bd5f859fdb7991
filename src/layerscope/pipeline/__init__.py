"""All that only the workflow needs: its config, its plan, and its jobs."""
