"""`FileDataset`: finding files, indexing them into a cache, and reading rows from them."""
