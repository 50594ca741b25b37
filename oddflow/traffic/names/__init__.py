"""What a flow says of itself: its protocol, its name and its client."""
