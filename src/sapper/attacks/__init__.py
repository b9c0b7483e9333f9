"""Methods that propose witnesses."""
