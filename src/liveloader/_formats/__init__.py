"""Readers that turn a file into chunks of typed columns. Each imports its library on first use."""
