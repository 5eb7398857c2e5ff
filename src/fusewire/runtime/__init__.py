"""Back-end choice, operator registration, cached launches and device facts."""
