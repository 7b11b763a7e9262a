"""The engine folder: building it, opening it, and turning its graphs into something that runs."""
