"""Model, threat and rows compiled together; the goal; the referee."""
