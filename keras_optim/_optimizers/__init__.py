"""One file per optimizer: its rule and its class."""
