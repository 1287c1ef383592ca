"""The types that the floors above share."""
