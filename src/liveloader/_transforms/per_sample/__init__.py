"""Running known transforms on one deferred image, with torch's own random numbers."""
