"""Result rows as tables, plots and pages."""
