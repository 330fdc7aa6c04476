"""Match stored BigQuery jobs to the Dataform actions that ran them."""
