"""Options, log formats and summaries that the CLI and the integrations share."""
