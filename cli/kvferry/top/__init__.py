"""`kvferry top`: a live view of a fleet, drawn from a gateway's `/fleet`."""
