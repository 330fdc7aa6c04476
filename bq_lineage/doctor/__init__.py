"""The setup checks of the `doctor` command."""
