"""The update of whole parameters by one rank. Nothing in here communicates."""
