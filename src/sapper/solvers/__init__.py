"""Methods that close the bracket exactly."""
