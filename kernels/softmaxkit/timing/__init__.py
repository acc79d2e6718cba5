"""Times engines side by side on the same work, each with its error."""
