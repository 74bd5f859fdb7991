"""From tables to figures, findings and the report page."""
