"""Run the Dataform CLI and read its logs and results."""
