"""`mlrt.batch_function`: concurrent calls of one function become one call on all their rows."""
