"""Running known transforms on one image, with torch's own random numbers."""
