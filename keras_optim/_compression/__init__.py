"""The SFP format and weight files."""
