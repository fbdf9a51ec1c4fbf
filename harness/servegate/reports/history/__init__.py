"""What earlier runs say of this one, for `servegate report --history`."""
