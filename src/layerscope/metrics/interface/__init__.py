"""What every metric shares: how it is declared, what it is given, and how it is run."""
