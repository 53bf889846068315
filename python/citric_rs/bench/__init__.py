"""Speed measurements through the public API, and random models to take them on."""
