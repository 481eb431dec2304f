"""Facts about chips, links and host memory. Nothing here knows of a step."""
