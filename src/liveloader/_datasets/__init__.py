"""The datasets that we ship. They are ordinary torch datasets, right in torch's loader too."""
