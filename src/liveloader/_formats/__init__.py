"""From a file to chunks of typed columns. A format's library is imported when it is first read."""
