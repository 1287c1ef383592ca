"""The types that the packages above this one share."""
