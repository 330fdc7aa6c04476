"""Analyze the actions of a Dataform graph in dependency order."""
