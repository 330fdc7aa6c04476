"""Read workflow invocations from the hosted Dataform API."""
