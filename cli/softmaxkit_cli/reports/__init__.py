"""Draws records. Each command has a module here with `draw(record, console)`."""
