"""The samplers that we ship. They are ordinary torch samplers, right in torch's loader too."""
