"""The library's own datasets. They are ordinary torch datasets, right in torch's loader too."""
