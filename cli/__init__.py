"""What every command shares: short errors, and checks of its options."""
