"""`diagnose` and `contact_sheet`, which find what is slow or wrong in any loader."""
