"""From a run's records to the report that a person reads."""
