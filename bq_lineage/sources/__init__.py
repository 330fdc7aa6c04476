"""Read runs from files and APIs."""
